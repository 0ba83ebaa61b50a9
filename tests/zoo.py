"""TorchScript archives of many kinds, made by torch's own compiler, each with calls to try."""

import enum
import functools
import io
import warnings
from typing import NamedTuple

import torch
from support import archive_of, silero_path, stock
from torch import Tensor, nn
from torch.jit._async import fork, wait
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

ZOO = {}


def entry(make):
    """`make()` gives the compiled module, its calls, and maybe extra files."""
    ZOO[make.__name__] = make
    return make


def forward(*calls):
    return [("forward", args if isinstance(args, tuple) else (args,)) for args in calls]


def rows(width=4):
    return forward(torch.randn(2, width), torch.randn(5, width))


def images():
    return forward(torch.randn(2, 3, 16, 16), torch.randn(5, 3, 16, 16))


def script(module):
    return stock("script")(module.eval())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(x + self.bn(self.conv(x)))


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(Block(), Block())
        self.pool, self.drop, self.head = nn.AdaptiveAvgPool2d(1), nn.Dropout(0.2), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.drop(self.pool(self.blocks(self.stem(x))).flatten(1)))


@entry
def cnn_scripted():
    return script(CNN()), images()


@entry
def cnn_traced():
    return stock("trace")(CNN().eval(), torch.randn(2, 3, 16, 16)), images()


@entry
def cnn_frozen():
    return stock("freeze")(script(CNN())), images()


class Loops(nn.Module):
    def forward(self, x, limit: int):
        for i in range(10):
            if i % 2 == 0:
                continue
            if i > limit:
                break
            x = x * 0.5 + i
        return x


@entry
def loop_break_continue():
    return script(Loops()), forward((torch.randn(2, 4), 5), (torch.randn(5, 4), 5))


class EarlyReturn(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return -x


@entry
def early_return_on_value():
    return script(EarlyReturn()), forward(torch.ones(2, 4), -torch.ones(5, 4))


class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(6, 8), nn.GRUCell(8, 8), nn.Linear(8, 6)

    def forward(self, h):
        tokens = [1]
        while len(tokens) < 8 and tokens[-1] != 0:
            h = self.cell(self.embed(torch.tensor([tokens[-1]])), h)
            tokens.append(int(self.out(h).argmax()))
        return tokens


@entry
def greedy_decoder():
    return script(Greedy()), forward(torch.randn(1, 8), torch.randn(1, 8))


class Masked(nn.Module):
    def forward(self, x, mask: Tensor | None = None, scale: float = 2.0):
        return x * scale if mask is None else x * mask


@entry
def optional_argument():
    return script(Masked()), forward((torch.randn(2, 4), torch.rand(2, 4)), torch.randn(5, 4))


class Containers(nn.Module):
    def forward(self, d: dict[str, Tensor], xs: list[Tensor], t: tuple[Tensor, int]):
        return {k: v + t[0] * t[1] for k, v in d.items()}, [x.relu() for x in xs]


@entry
def dict_list_tuple():
    def args(n):
        a, b, c, d = torch.randn(4, n, 4).clone().unbind()
        return {"a": a.clone(), "b": b.clone()}, [c.clone()], (d.clone(), 3)

    return script(Containers()), forward(args(2), args(5))


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Sorted(nn.Module):
    def forward(self, p: Pair) -> Pair:
        return Pair(torch.minimum(p.low, p.high), torch.maximum(p.low, p.high))


@entry
def named_tuple():
    return script(Sorted()), forward(*[((torch.randn(n, 4), torch.randn(n, 4)),) for n in (2, 5)])


class Scaler:
    def __init__(self, mean: Tensor, std: float):
        self.mean, self.std = mean, std

    def apply(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class ClassAndEnum(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaler, self.mode = Scaler(torch.randn(4), 2.0), Mode.MEAN

    def forward(self, x):
        x = self.scaler.apply(x)
        return x.sum(1) if self.mode == Mode.SUM else x.mean(1)


@entry
def class_and_enum():
    stock("script")(Scaler)
    return script(ClassAndEnum()), rows()


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.dec = nn.Linear(4, 2), nn.Linear(2, 4)

    @torch.jit.export
    def encode(self, x):
        return self.enc(x)

    @torch.jit.export
    def decode(self, z):
        return self.dec(z)


class AutoEncoder(Codec):
    def forward(self, x):
        return self.decode(self.encode(x))


@entry
def several_methods():
    calls = [("encode", (torch.randn(2, 4),)), ("decode", (torch.randn(2, 2),))]
    return script(AutoEncoder()), rows() + calls


@entry
def no_forward():
    return script(Codec()), [("encode", (torch.randn(2, 4),)), ("decode", (torch.randn(2, 2),))]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 1), "b": nn.Linear(4, 2)})

    def forward(self, x, task: str):
        for layer in self.layers:
            x = layer(x).tanh()
        for name, head in self.heads.items():
            if name == task:
                x = head(x)
        return x


@entry
def module_list_dict():
    return script(Heads()), forward((torch.randn(2, 4), "a"), (torch.randn(5, 4), "a"))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.sum(0)
        return x + self.total


@entry
def state_buffer():
    return script(Running()), rows()


class Counting(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.steps, self.history = 0, []

    def forward(self, x):
        self.steps += 1
        self.history.append(x.sum(0))
        return torch.stack(self.history).sum(0) / self.steps


@entry
def state_int_list():
    return script(Counting()), rows()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Packed(Recurrent):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]


@entry
def lstm():
    return script(Recurrent()), forward(torch.randn(2, 7, 4), torch.randn(5, 7, 4))


@entry
def lstm_packed():
    calls = [(torch.randn(len(n), 7, 4), torch.tensor(n)) for n in ([7, 3], [2, 6, 4])]
    return script(Packed()), forward(*calls)


@entry
def transformer_scripted():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    return script(model), forward(torch.randn(2, 7, 8), torch.randn(5, 7, 8))


@entry
def quantized_dynamic():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    return script(torch.ao.quantization.quantize_dynamic(model, {nn.Linear})), rows()


@entry
def quantized_static():
    q = torch.ao.quantization
    model = nn.Sequential(q.QuantStub(), nn.Conv2d(3, 4, 3), nn.ReLU(), q.DeQuantStub()).eval()
    model.qconfig = q.get_default_qconfig()
    model = q.prepare(model)
    model(torch.randn(8, 3, 16, 16))
    return stock("trace")(q.convert(model), torch.randn(2, 3, 16, 16)), images()


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x):
        futures = [fork(member, x) for member in self.members]
        return torch.stack([wait(f) for f in futures]).mean(0)


@entry
def fork_wait():
    return script(Forked()), rows()


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.vocab, self.labels = {"good": 1, "bad": 2}, ["neg", "pos"]
        self.embed = nn.Embedding(3, 2)

    def forward(self, text: str):
        ids = [self.vocab.get(word, 0) for word in text.lower().strip().split(" ")]
        scores = self.embed(torch.tensor(ids)).mean(0)
        return f"{self.labels[int(scores.argmax())]}:{len(ids)}", scores


@entry
def string_ops():
    return script(Text()), forward(" Good film ", "BAD bad café")


class Guarded(nn.Module):
    def forward(self, x):
        assert x.dim() == 2, "need a matrix"
        if torch.isnan(x).any():
            raise ValueError("NaN in input")
        return x.softmax(1)


@entry
def raise_assert():
    return script(Guarded()), rows() + forward(torch.ones(3), torch.full((2, 4), float("nan")))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.embed(ids))


@entry
def tied_extra_files():
    calls = forward(torch.randint(10, (2, 3)), torch.randint(10, (5, 3)))
    return script(Tied()), calls, {"config.json": '{"vocab": 10}', "blob.bin": b"\x00\xff"}


class Filter(nn.Module):
    def forward(self, boxes, scores):
        keep = torch.nonzero(scores > 0.5).squeeze(1)
        return boxes[keep], scores[keep]


@entry
def data_dependent_shape():
    return script(Filter()), forward(*[(torch.rand(n, 4), torch.rand(n)) for n in (6, 9)])


class Positions(nn.Module):
    def forward(self, x):
        return x + torch.arange(x.size(1), device=x.device).to(x.dtype) @ torch.eye(
            4, dtype=x.dtype
        )


@entry
def traced_device_dtype():
    """The trace has "cpu" and float32 as constants."""
    return stock("trace")(Positions(), torch.randn(2, 4)), rows()


def swish(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.5 * x)


@entry
def script_function():
    return stock("script")(swish), rows()


@entry
def hf_bert_traced():
    from transformers import BertConfig, BertModel

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
            self.bert = BertModel(BertConfig(vocab_size=50, intermediate_size=32, **sizes))

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids, attention_mask).last_hidden_state

    def args(n):
        mask = torch.ones(n, 7, dtype=torch.long)
        mask[0, 4:] = 0
        return torch.randint(50, (n, 7)), mask

    return stock("trace")(Encoder().eval(), args(2)), forward(args(2), args(5))


@entry
def silero_vad():
    return silero_path(), forward(*[(torch.randn(2, 512) / 10, 16000) for _ in range(3)])


@functools.cache
def _made(name):
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        module, calls, *extra_files = ZOO[name]()
    if name == "silero_vad":
        return module.read_bytes(), calls
    return archive_of(module, _extra_files=dict(*extra_files)).getvalue(), calls


def archive(name):
    return io.BytesIO(_made(name)[0])


def calls(name):
    """The (method, arguments) to call in order. The first call succeeds."""
    return _made(name)[1]
