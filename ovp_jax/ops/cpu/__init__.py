"""The convolution algorithms and fusion barriers that only a CPU uses."""
