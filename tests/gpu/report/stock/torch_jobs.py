"""Stock PyTorch models as users run them: `python torch_jobs.py JOB [FIX...]`.

The weights are random, and the deeper models have fewer layers, so that they compile quickly.
"""

import itertools
import sys
from contextlib import contextmanager

import control
import numpy as np
import torch
import torchvision
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

JOB, *FIXES = sys.argv[1:]
DEVICE = torch.device("cuda")


def train(tick, model, loss_of, batches, *, autocast=False, log_every=1, compiled=False):
    if "tf32" in FIXES:
        torch.set_float32_matmul_precision("high")
    if "graphs" in FIXES:
        model.compile(mode="reduce-overhead")
    elif compiled or "compiled" in FIXES:
        model.compile()
    if "unread" in FIXES:
        log_every = 50
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    total, history = torch.zeros((), device=DEVICE), []
    for number, batch in enumerate(batches):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
        if number % log_every == 0:
            history.append(total.item() / (number + 1))
        tick()


def uploaded(batches):
    for batch in batches:
        yield [tensor.to(DEVICE, non_blocking="pinned" in FIXES) for tensor in batch]


def prefetched(batches):
    stream, current = torch.cuda.Stream(), torch.cuda.current_stream()
    for batch in batches:
        with torch.cuda.stream(stream):
            ready = [tensor.to(DEVICE, non_blocking=True) for tensor in batch]
        current.wait_stream(stream)
        for tensor in ready:
            tensor.record_stream(current)
        yield ready


def classify(tick, model, batches, *, autocast):
    def loss_of(images, labels):
        images = images / 255 if "uint8" in FIXES else images
        return torch.nn.functional.cross_entropy(model(images), labels)

    upload = prefetched if "prefetch" in FIXES else uploaded
    train(tick, model.to(DEVICE), loss_of, upload(batches), autocast=autocast, log_every=10)


class Photos:
    def __init__(self):
        self.photo = Image.fromarray(np.random.randint(0, 255, (256, 256, 3), np.uint8))
        self.transform = transforms.Compose(
            [transforms.RandomCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.transform(self.photo), index % 1000


def resnet50(tick):
    """In float32, with a DataLoader's defaults."""
    workers = {"num_workers": 8, "persistent_workers": True} if "workers" in FIXES else {}
    loader = DataLoader(Photos(), batch_size=64, pin_memory="pinned" in FIXES, **workers)
    classify(tick, torchvision.models.resnet50(), loader, autocast=False)


def resnet18(tick):
    """In mixed precision, on a data set that is kept in the host's memory."""
    batches = [[torch.rand(256, 3, 224, 224), torch.randint(1000, (256,))] for _ in range(2)]
    if "uint8" in FIXES:
        batches = [[images.mul(255).byte(), labels] for images, labels in batches]
    if "pinned" in FIXES:
        batches = [[tensor.pin_memory() for tensor in batch] for batch in batches]
    classify(tick, torchvision.models.resnet18(), itertools.cycle(batches), autocast=True)


def build(kind, config, **options):
    with DEVICE:
        return kind.from_config(config, **options)


def learn_language(tick, model, shape, **options):
    def loss_of(ids):
        return model(ids, labels=ids).loss

    model.loss_type = "ForCausalLM"  # or else GPT-2 logs a warning, which cuts a compiled graph in two
    batches = [[torch.randint(30000, shape, device=DEVICE)] for _ in range(8)]
    train(tick, model, loss_of, itertools.cycle(batches), **options)


def gpt2(tick):
    """DistilGPT-2, with its 50,257 tokens, under bfloat16 autocast."""
    model = build(transformers.AutoModelForCausalLM, transformers.GPT2Config(n_layer=6))
    if "padded" in FIXES:
        model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
    # With a smaller batch, PyTorch's profiler can slow the host until it sets the pace.
    learn_language(tick, model, (32, 512), autocast=True)


def compiled(tick):
    """A compiled GPT-2 that reads its loss every step."""
    config = transformers.GPT2Config(n_layer=4, vocab_size=50304)
    model = build(transformers.AutoModelForCausalLM, config)
    learn_language(tick, model, (12, 512), autocast=True, compiled=True)


def bert(tick):
    """BERT-base, fine-tuned in float32."""
    model = build(transformers.AutoModelForSequenceClassification, transformers.BertConfig())

    def loss_of(ids, labels):
        return model(ids, labels=labels).loss

    batch = torch.randint(30000, (16, 256), device=DEVICE), torch.randint(2, (16,), device=DEVICE)
    train(tick, model, loss_of, itertools.repeat(batch))


def llama(tick):
    """A small Llama in bfloat16, with eager attention."""
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=16
    )
    attention = "sdpa" if "sdpa" in FIXES else "eager"
    model = build(
        transformers.AutoModelForCausalLM, config, dtype=torch.bfloat16, attn_implementation=attention
    )
    learn_language(tick, model, (3, 2048))


def generate(tick):
    """Llama 3.2 1B with half of its layers. A step is a token."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=8,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    model = build(transformers.AutoModelForCausalLM, config, dtype=torch.bfloat16).eval()
    prompts = torch.randint(30000, (8, 32), device=DEVICE)
    if "graphs" in FIXES:
        return decode_in_a_graph(tick, model, prompts)

    def complete(*processors):
        model.generate(prompts, max_new_tokens=128, logits_processor=list(processors))

    def count(_, scores):
        tick()
        return scores

    complete()  # cuDNN plans its attention anew for each length that it has not seen
    while True:
        complete(count)


@torch.no_grad()
def decode_in_a_graph(tick, model, prompts):
    """`generate` would put only the model in a graph, and launch the choice of a token kernel by kernel."""
    cache = transformers.StaticCache(model.config, max_cache_len=160)

    def choose(tokens):
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    replay = torch.compile(choose, mode="reduce-overhead")
    while True:
        tokens = choose(prompts)
        for _ in range(127):
            tick()
            tokens = replay(tokens).clone()
        tick()
        cache.reset()


@contextmanager
def profiler(path):
    with torch.profiler.profile(with_stack=True, record_shapes=True) as profile:
        yield
    profile.export_chrome_trace(path)


control.serve(
    {job.__name__: job for job in (resnet50, resnet18, gpt2, compiled, bert, llama, generate)}[JOB],
    synchronize=torch.cuda.synchronize,
    free_memory=torch.cuda.empty_cache,
    profiler=profiler,
)
