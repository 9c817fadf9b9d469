import pytest

from ovp_jax.config import PRESETS, Config, load_config
from ovp_jax.errors import InputError

RECIPE = {
    "data": "cifar10",
    "epochs": 150,
    "batch_size": 64,
    "lr": 0.002,
    "momentum": 0.9,
    "weight_decay": 0.001,
}
OPTIONAL_SETTINGS = [
    "nesterov",
    "warmup_epochs",
    "label_smoothing",
    "flip",
    "crop",
    "resized_crop",
    "mixup",
    "cutmix",
    "validation",
    "min_steps",
    "pretrained",
]
STAGES = {"resnet50a": ("C1",), "resnet50b": ("C1", "C2")}
PAPER_MODELS = ["vgg11", "vgg13", "vgg16", "vgg19", "resnet18", "resnet34", "resnet50", *STAGES]


@pytest.mark.parametrize("model_name", PAPER_MODELS)
def test_paper_presets_match_paper_recipe(model_name):
    for method in ["tqrd", "rsvd"] if model_name in STAGES else ["none", "tqrd", "rsvd"]:
        config = load_config(f"{model_name}_{method}".removesuffix("_none"))
        assert (config.model, config.method, config.width) == (model_name.rstrip("ab"), method, 1)
        assert config.stages == STAGES.get(model_name, ("C1", "C2", "C3", "C4", "C5"))
        assert config.model_dump(include=set(RECIPE)) == RECIPE
        assert (config.schedule, config.init, config.precision) == ("constant", "uniform", "float32")
        assert not any(getattr(config, key) for key in OPTIONAL_SETTINGS)


@pytest.mark.parametrize("name", PRESETS)
def test_config_round_trips_through_toml(name, tmp_path):
    config = load_config(name)
    (tmp_path / "config.toml").write_text(config.to_toml())
    assert load_config(tmp_path / "config.toml") == config


def test_config_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbfmodel = "resnet18"\r\nlr = 1\r\n')
    assert load_config(tmp_path / "a.toml") == Config(model="resnet18", lr=1.0)


@pytest.mark.parametrize("stages", ["C1-C3", "c3,C1, C2", ["C1-C2", "C3"]])
def test_stage_notations_are_equivalent(stages):
    assert load_config("vgg11_tqrd", stages=stages).stages == ("C1", "C2", "C3")


@pytest.mark.parametrize(
    ("size", "expected"), [("32", 32), ("32x32", 32), ("24X40", "24x40"), ((24, 40), "24x40")]
)
def test_image_size_is_normalized(size, expected, tmp_path):
    (tmp_path / "a.toml").write_text(load_config("vgg11", image_size=size).to_toml())
    assert load_config(tmp_path / "a.toml").image_size == expected


def test_run_name_depends_only_on_settings():
    name = load_config("vgg11_tqrd").get_run_name()
    assert load_config("vgg11", method="tqrd", lr="2e-3").get_run_name() == name
    assert load_config("vgg11_tqrd", seed=1).get_run_name() != name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Unknown setting 'epoch'. Did you mean 'epochs'?"),
        ('method = "tqdr"', "Invalid method: 'tqdr'. Did you mean 'tqrd'?"),
        ("epochs = true", "Invalid epochs: True"),
        ('image_size = "32x0"', "Invalid image_size: '32x0'. It should be N or HxW"),
        ("image_size = [32, 32, 3]", "It should be N or HxW"),
        ("lr = nan", "Invalid lr: nan"),
        ('stages = "C3-C1"', "Invalid stages"),
        ("lr = ", "is not valid UTF-8 TOML"),
        ('schedule = "cosine"\nwarmup_epochs = 150', "must be less than epochs"),
        ('stem = "imagenet"', "does not apply to model"),
        ("#" * 2**21, "exceeds the 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_config_raises_one_line_error(text, message, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError) as error:
        load_config(tmp_path / "a.toml")
    assert message in str(error.value)
    assert "\n" not in str(error.value)
