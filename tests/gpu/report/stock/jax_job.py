"""A vision transformer in Flax that NumPy feeds: `python jax_job.py jax [FIX...]`."""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import control
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

FIXES = sys.argv[2:]
WIDTH, LAYERS, BATCH = 768, 4, 256
RANDOM = np.random.default_rng(0)
IMAGES, LABELS = (
    RANDOM.integers(256, size=(10000, 32, 32, 3), dtype=np.uint8),
    RANDOM.integers(10, size=10000),
)


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        dense, norm = partial(nn.Dense, dtype=jnp.bfloat16), partial(nn.LayerNorm, dtype=jnp.bfloat16)
        patches = images.reshape(-1, 8, 4, 8, 12).swapaxes(2, 3).reshape(-1, 64, 48)
        tokens = dense(WIDTH)(patches) + nn.Embed(64, WIDTH, dtype=jnp.bfloat16)(jnp.arange(64))
        for _ in range(LAYERS):
            tokens += nn.MultiHeadDotProductAttention(12, dtype=jnp.bfloat16)(norm()(tokens))
            tokens += dense(WIDTH)(nn.gelu(dense(4 * WIDTH)(norm()(tokens))))
        return nn.Dense(10)(norm()(tokens).mean(1))


@partial(jax.jit, donate_argnums=0)
def train_step(state, images, labels):
    def loss_of(params):
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(params, images), labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


@jax.jit
def initial_state(key):
    model = VisionTransformer()
    params = model.init(key, jnp.zeros((1, 32, 32, 3)))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-4))


def next_batch():
    chosen = RANDOM.integers(len(IMAGES), size=BATCH)
    images = (IMAGES[chosen].astype(np.float32) - 120) / 64
    return jax.device_put((images, LABELS[chosen]))


def prefetched():
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next_batch)
        while True:
            batch, coming = coming.result(), pool.submit(next_batch)
            yield batch


def train(tick):
    state, history = initial_state(jax.random.key(0)), []
    batches = prefetched() if "prefetch" in FIXES else (next_batch() for _ in range(10**9))
    for number, batch in enumerate(batches):
        state, loss = train_step(state, *batch)
        if "unread" not in FIXES or number % 50 == 0:
            history.append(float(loss))
        tick()


@contextmanager
def profiler(path):
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            yield
        shutil.copy(next(Path(folder).rglob("*.trace.json.gz")), path)


control.serve(
    train,
    synchronize=lambda: jax.block_until_ready(jax.live_arrays()),
    free_memory=lambda: None,  # JAX keeps what it has taken
    profiler=profiler,
)
