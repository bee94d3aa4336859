"""The benchmark's work: four Q-networks, with the same weights and batch for every contender."""

import dataclasses

import numpy as np

LEARNING_RATE = 1e-4
CLIP = 10.0


@dataclasses.dataclass(frozen=True)
class Model:
    batch: int
    #: The widths of the dense layers, from the input on.
    widths: tuple[int, ...]
    #: Channels in, channels out, size and stride of each convolution.
    convs: tuple[tuple[int, int, int, int], ...] = ()
    #: If not 0, a "step" is PPO's whole update phase: so many shuffled passes over the batch, in minibatches.
    epochs: int = 0
    minibatch: int = 64

    def weights(self) -> list[np.ndarray]:
        """A weight and a bias for each layer. Filters are (out, in, rows, columns), matrices (in, out)."""
        rng, result = np.random.default_rng(0), []
        for n_in, n_out, size, _ in self.convs:
            result += [rng.normal(0, (n_in * size * size) ** -0.5, (n_out, n_in, size, size)), np.zeros(n_out)]
        for n_in, n_out in zip(self.widths, self.widths[1:], strict=False):
            result += [rng.normal(0, n_in**-0.5, (n_in, n_out)), np.zeros(n_out)]
        return [array.astype(np.float32) for array in result]

    def batches(self, rank: int) -> list[list[np.ndarray]]:
        """Observations, actions and targets. Several, so that the loss cannot fall to nothing."""
        rng, result = np.random.default_rng(1 + rank), []
        for _ in range(8):
            if self.convs:
                observations = rng.integers(256, size=(self.batch, 4, 84, 84), dtype=np.uint8)
            else:
                observations = rng.standard_normal((self.batch, self.widths[0]), np.float32)
            result.append(
                [
                    observations,
                    rng.integers(self.widths[-1], size=self.batch),
                    rng.standard_normal(self.batch, np.float32),
                ]
            )
        return result


MODELS = {
    "small": Model(64, (8, 64, 64, 4)),
    "medium": Model(128, (8, 256, 256, 4)),
    "large": Model(32, (512, 1024, 1024, 18)),
    "cnn": Model(32, (3136, 512, 6), ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))),
}
PPO_PHASE = {"ppo": Model(1024, (8, 64, 64, 4), epochs=10)}
