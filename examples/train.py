"""Trains a small CNN on scikit-learn's digits, with NumPy and miopy's gradients alone.

Needs `pip install '.[examples]'`.
"""

import sys
from dataclasses import dataclass

import numpy as np
from sklearn.datasets import load_digits

import miopy

EPOCHS, BATCH, MOMENTUM = 15, 50, 0.9
HELD_OUT = 447


@dataclass
class Layer:
    w: np.ndarray
    geometry: dict[str, object]
    activation: str | None

    def __post_init__(self) -> None:
        self.bias = np.zeros(len(self.w), np.float32)
        self.velocities = [np.zeros_like(self.w), np.zeros_like(self.bias)]

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.x = x
        self.y = miopy.convolution_forward(x, self.w, self.bias, activation=self.activation, **self.geometry)
        return self.y

    def learn(self, dy: np.ndarray, rate: float) -> np.ndarray:
        """Takes one step of gradient descent, and gives the gradient for the layer before."""
        dy = dy * (self.y > 0) if self.activation else dy
        dx = miopy.convolution_backward_data(dy, self.w, self.x.shape, **self.geometry)
        dw = miopy.convolution_backward_weights(dy, self.x, self.w.shape, **self.geometry)
        dbias = miopy.convolution_backward_bias(dy, "NHWC")
        for values, velocity, gradient in zip((self.w, self.bias), self.velocities, (dw, dbias), strict=True):
            velocity[...] = MOMENTUM * velocity + gradient
            values -= rate * velocity
        return dx


def main() -> None:
    generator = np.random.default_rng(0)
    digits = load_digits()
    images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target
    test, train = np.split(generator.permutation(len(images)), [HELD_OUT])

    def layer(shape: tuple[int, ...], activation: str | None, **geometry: int) -> Layer:
        w = generator.standard_normal(shape, np.float32) * (2 / np.prod(shape[1:]).item()) ** 0.5
        return Layer(w, {"layout": "NHWC", **geometry}, activation)

    layers = [
        layer((16, 3, 3, 1), "relu", padding=1),
        layer((32, 3, 3, 16), "relu", padding=1, stride=2),
        layer((10, 4, 4, 32), None),
    ]

    def logits_of(x: np.ndarray) -> np.ndarray:
        for each in layers:
            x = each.forward(x)
        return x.reshape(-1, 10)

    for epoch in range(EPOCHS):
        for batch in generator.permutation(train).reshape(-1, BATCH):
            logits = logits_of(images[batch])
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            gradient = odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[labels[batch]]
            gradient = gradient.reshape(BATCH, 1, 1, 10) / BATCH
            for each in reversed(layers):
                gradient = each.learn(gradient, rate=0.05 * (1 - epoch / EPOCHS))
    accuracy = (logits_of(images[test]).argmax(axis=1) == labels[test]).mean()
    print(f"Accuracy on {HELD_OUT} held-out images after {EPOCHS} epochs: {accuracy:.1%}")
    if accuracy <= 0.95:
        sys.exit("That is too low.")


if __name__ == "__main__":
    main()
