"""Small models of unlike kinds. Each comes with a function from a batch size and a length to inputs."""

from vision import datasets  # noqa: F401 (timm imports torchvision)

# isort: split
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional


def rows(batch, length):
    return [torch.randn(batch, 6)]


def sequences(batch, length):
    return [torch.randn(batch, length, 8)]


def images(batch, length):
    return [torch.randn(batch, 3, 16 + 4 * length, 32)]


def squares(batch, length):
    return [torch.randn(batch, 3, 32, 32)]


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return [torch.randint(3, 50, (batch, length)), mask]


class Call(nn.Module):
    """Layers, and a function of them and the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Untouched(Reverse):
    @staticmethod
    def forward(ctx, x):
        return x


def dropouts():
    layers = [
        nn.Linear(6, 16),
        nn.Dropout(0.3),
        nn.SELU(),
        nn.AlphaDropout(0.2),
        nn.RReLU(),
        nn.Unflatten(1, (4, 4)),
    ]
    layers += [nn.Dropout1d(0.3), nn.FeatureAlphaDropout(0.2), nn.Flatten(), nn.Linear(16, 16)]
    return nn.Sequential(*layers, nn.Dropout(0.1, inplace=True), nn.PReLU()), rows


def norms():
    layers = [nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.Dropout2d(0.2)]
    layers += [
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.MaxPool2d(2),
        nn.InstanceNorm2d(4),
    ]
    layers += [
        nn.ConvTranspose2d(4, 4, 2, 2),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.GroupNorm(2, 4),
    ]
    return nn.Sequential(
        *layers, nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(2)
    ), images


def masks():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), timm.layers.DropBlock2d(0.3, 3), timm.layers.DropPath(0.3)
    ), squares


def recurrent():
    def run(m, x):
        y, (_, cell) = m.lstm(x)
        return m.rnn(m.gru(y)[0]), cell

    options = {"num_layers": 2, "dropout": 0.3, "batch_first": True}
    parts = {"lstm": nn.LSTM(8, 4, bidirectional=True, **options), "gru": nn.GRU(8, 5, **options)}
    return Call(run, rnn=nn.RNN(5, 3, **options), **parts), lambda batch, length: [torch.randn(batch, 5, 8)]


def transformer():
    def run(m, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return m.attention(*[m.transformer(x, x, tgt_mask=mask, tgt_is_causal=True)] * 3)

    parts = {"attention": nn.MultiheadAttention(8, 2, dropout=0.2, batch_first=True)}
    return Call(run, transformer=nn.Transformer(8, 2, 1, 1, 16, batch_first=True), **parts), sequences


def fourier():
    def run(m, x):
        modes = torch.einsum("bki,kio->bko", torch.fft.rfft(x, dim=1)[:, :3], m.weights) * (1 + 2j)
        return torch.fft.irfft(modes, n=x.shape[1], dim=1) + m.skip(x)

    weights = nn.Parameter(torch.randn(3, 8, 8, dtype=torch.cfloat) / 8)
    return Call(run, weights=weights, skip=nn.Linear(8, 8)), sequences


def regions():
    def run(m, x):
        with torch.no_grad():
            teacher = m.drop(m.norm(m.layer(x)))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            rough = m.layer(x.detach().round()).detach()
        y = torch.cond(x.sum() > 0, lambda a: m.layer(a).sin(), lambda a: m.layer(a).cos(), (x,))
        start = torch.zeros((), dtype=torch.long), x
        _, z = torch.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a.tanh()), start)
        return {"sum": y + teacher + z, "rough": rough, "none": None, "half": x.shape[0] // 2}

    return Call(run, layer=nn.Linear(6, 6), norm=nn.BatchNorm1d(6), drop=nn.Dropout(0.5)), rows


def indexing():
    def run(m, ids, mask):
        x = m.table(ids) + m.bag(ids)[:, None] + m.offsets * torch.tensor([1.0, 2, 3, 4])
        x = x.masked_fill(mask[..., None] == 0, -torch.inf).softmax(1) * x.shape[1] ** -0.5
        x = x.index_put((torch.arange(x.shape[0]), ids[:, 0] % 2), m.offsets, accumulate=True)
        chosen = x[mask.bool()]
        best, places = x.topk(2)
        first, second = x.chunk(2, -1)
        return m.head(torch.cat([second, first], -1)), best, places, chosen.sum(0), functional.pad(x, (1, 0))

    parts = {
        "table": nn.Embedding(50, 4, padding_idx=3),
        "bag": nn.EmbeddingBag(50, 4),
        "head": nn.Linear(4, 50),
    }
    parts["head"].weight = parts["table"].weight
    parts["head"].bias.requires_grad_(False)
    model = Call(run, **parts)
    model.register_buffer("offsets", torch.rand(4), persistent=False)
    return model, tokens


def hugging_face(kind, config, inputs=tokens, call=None, **options):
    def make():
        model = kind(config(**{"vocab_size": 50, **options}))
        return Call(
            call or (lambda m, *given: m.model(given[0], attention_mask=given[1])[0]), model=model
        ), inputs

    return make


def vision(name, inputs=squares, **options):
    return lambda: (timm.create_model(name, num_classes=5, **options), inputs)


SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
ARCHITECTURES = {
    **{make.__name__: make for make in (dropouts, norms, recurrent, transformer, fourier)},
    **{make.__name__: make for make in (masks, regions, indexing)},
    "gpt2": hugging_face(
        transformers.GPT2LMHeadModel, transformers.GPT2Config, n_embd=16, n_head=2, n_layer=2, use_cache=False
    ),
    "llama": hugging_face(
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig,
        attention_dropout=0.1,
        num_key_value_heads=1,
        use_cache=False,
        **SMALL,
    ),
    "bert": hugging_face(transformers.BertForMaskedLM, transformers.BertConfig, **SMALL),
    "t5": hugging_face(
        transformers.T5ForConditionalGeneration,
        transformers.T5Config,
        call=lambda m, ids, mask: m.model(ids, mask, decoder_input_ids=ids, use_cache=False)[0],
        **{"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    ),
    "dinov2": hugging_face(
        transformers.Dinov2Model,
        transformers.Dinov2Config,
        squares,
        lambda m, x: m.model(x)[0],
        **{"image_size": 32, "patch_size": 8, "drop_path_rate": 0.3, **SMALL},
    ),
    # Among a million inputs of ReLU, float32 often rounds one to the wrong side of zero. PyTorch then ends
    # 4e-5 from its own float64. So the network with ReLU has a test of its own, in float64.
    "resnet": vision("test_resnet", images, act_layer=nn.SiLU, drop_rate=0.2, drop_path_rate=0.2),
    "efficientnet": vision("test_efficientnet", images, drop_rate=0.2, drop_path_rate=0.3),
    "convnext": vision("test_convnext", drop_path_rate=0.3),
    "nfnet": vision("test_nfnet"),
    "vit": vision("test_vit", img_size=32, depth=2, attn_drop_rate=0.1, drop_path_rate=0.3),
    "swin": vision(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(1, 2),
    ),
}
