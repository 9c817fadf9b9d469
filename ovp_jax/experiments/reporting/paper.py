"""The accuracies reported by Li and Li (2023), for arms with exactly the paper's settings."""

from ovp_jax.experiments.results import ArmResult

TABLE_1 = {  # the best epoch's test accuracy, for plain, tqrd and rsvd
    "vgg11": (85.58, 87.42, 86.75),
    "vgg13": (88.22, 89.33, 88.87),
    "vgg16": (86.24, 87.19, 86.40),
    "vgg19": (86.34, 87.39, 87.21),
}
REPORTED_ACCURACIES = {
    (model, method): f"{accuracy:.2f}"
    for model, row in TABLE_1.items()
    for method, accuracy in zip(("none", "tqrd", "rsvd"), row, strict=True)
} | {("resnet34", "tqrd"): "plain + 1.61"}


def get_reported_accuracy(arm: ArmResult) -> str:
    """Returns the paper's best accuracy, or an empty string if it reports none for these settings."""
    if arm.trials or arm.settings.keys() - {"model", "method", "log_layers"}:
        return ""
    return REPORTED_ACCURACIES.get((str(arm.settings.get("model")), str(arm.settings.get("method"))), "")
