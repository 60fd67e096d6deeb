"""Models that change something when they are called."""

import textwrap

import pytest
import torch

from tunemill.errors import ModelError
from tunemill.importer.graph import trace

NET = """
import collections, itertools, random, types
import numpy as np
SHARED = {{"sum": 0.0}}
count = 0

def remember(x, seen=[]):
    seen.append(x)
    return sum(seen)

@dataclasses.dataclass(slots=True)
class Slotted:
    last: float = 0.0

class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps

class Part(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.plain = torch.zeros(2, 4)
        self.register_buffer("buffer", torch.zeros(2, 4))
        self.register_buffer("ticks", torch.tensor(0))
        self.plain_ticks = torch.tensor(0)
        self.number, self.items, self.table, self.lazy = 0, [], {{}}, None
        self.slotted, self.scripted = Slotted(), {scripted}
        self.line = collections.deque([torch.zeros(2, 4)] * {length})
        self.slots, self.period, self.counter = [None] * {length}, 700, {counter}
        self.register_buffer("ring", torch.zeros(400, 4))
        self.tokens, self.flags = torch.zeros(400).long(), torch.zeros(400).bool()
        self.window = collections.deque(maxlen=2)
        self.box = types.SimpleNamespace(array=np.zeros(4, np.float32))

    def forward(self, x, at):
        global count
{body}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = Part()

    def forward(self, x, at):
        return self.part(x, at)

    def get_example_inputs(self):
        return torch.randn(2, 4), torch.tensor([0])
"""


def net(body):
    scripted = "torch.jit.script(Counting())" if "scripted" in body else None
    counter = "itertools.count()" if "counter" in body else None
    length = 400 if "self.line." in body or "self.slots" in body else 2
    body = textwrap.indent(body.replace("; ", "\n"), " " * 8)
    return NET.format(scripted=scripted, counter=counter, length=length, body=body)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("self.part.plain", "self.plain = self.plain + x; return self.plain * 2"),
        ("self.part.plain", "self.plain.add_(x); return self.plain * 2"),
        ("self.part.plain", "self.plain[at] = x[:1]; return self.plain * 2"),
        ("self.part.buffer", "self.buffer.index_copy_(0, at, x[:1]); return self.buffer.sum(0)"),
        ("self.part.buffer", "last = self.buffer; self.buffer = x.clone(); return x - last"),
        ("self.part.buffer", "self.buffer.lerp_(x, 1e-7); return x - self.buffer"),
        ("self.part.linear.bias", "self.linear.bias.data += x[0]; return self.linear(x)"),
        ("self.part.number", "self.number += 1; return x * self.number"),
        ("self.part.number", "self.number += 1; return x * (2 if self.number > 500 else 1)"),
        ("self.part.number", "self.number = not self.number; return x + self.number"),
        ("self.part.ticks", "self.ticks += 1; return x + (self.ticks > 500)"),
        ("self.part.items", "self.items.append(x); return torch.cat(self.items)"),
        ("self.part.table", "return x - self.table.setdefault('first', x.mean())"),
        ("self.part.window", "self.window.append(x); return sum(self.window)"),
        ("self.part.box.array", "self.box.array += 1; return x + torch.tensor(self.box.array)"),
        ("self.part.new", "self.new = getattr(self, 'new', 0) + x; return self.new"),
        ("self.part.slotted.last", "self.slotted.last += x; return self.slotted.last * 2"),
        ("self.part.scripted.steps", "return self.scripted(x)"),
        ("self.part.line", "self.line.append(x); return x + self.line.popleft()"),
        (
            "self.part.slots",
            "old, *self.slots = *self.slots, x; return x * 2 if old is None else x + old",
        ),
        ("self.part.ring", "self.ring = torch.cat([self.ring[2:], x]); return x + self.ring[:2]"),
        (
            "self.part.ring, self.part.number",
            "self.number += 1; self.ring[self.number % 400] = x[0]; "
            "return x + self.ring[(self.number + 1) % 400]",
        ),
        (
            "self.part.tokens",
            "self.tokens = torch.cat([self.tokens[1:], at]); return x[self.tokens[:1]]",
        ),
        (
            "self.part.flags",
            "self.flags = torch.cat([self.flags[1:], at == 0]); return x + self.flags[0]",
        ),
        (
            "self.part.items",
            "self.items.append(x); return x + self.items[-20] if len(self.items) >= 20 else x * 2",
        ),
        (
            "self.part.items",
            "y = x + self.plain; self.items.append(y); "
            "if len(self.items) == self.period: self.plain, self.items = sum(self.items), []; "
            "return y",
        ),
        ("self.part.table", "self.table[len(self.table)] = x; return x + (len(self.table) > 900)"),
        (
            "self.part.plain",
            "self.plain = torch.cat([self.plain, x]); return x + (len(self.plain) > 5000)",
        ),
        ("self.part.number", "self.number += 1; return x + (self.number == 1234)"),
        ("self.part.counter", "return x + next(self.counter) + random.random() + np.random.rand()"),
        ("self.part.counter", "return x + (next(self.counter) > 50)"),
        ("self.part.counter", "return x + (next(self.counter) > 5000)"),
        ("Part.calls", "Part.calls += 1; return x * Part.calls"),
        ("the global SHARED", "SHARED['sum'] += x; return SHARED['sum'] * 2"),
        ("the global count", "count += 1; return x * count"),
        ("a default argument of remember", "return remember(x)"),
        (
            "self.part.plain",
            "self.number += 1; self.lazy = x; self.plain += x; return self.plain + torch.rand(4)",
        ),
    ],
)
def test_every_kind_of_state_gets_the_same_refusal(export_code, name, body):
    with pytest.raises(ModelError) as raised:
        export_code(net(body))
    assert raised.value.status == "fail_export"
    assert str(raised.value) == (
        f"the model keeps state between calls in {name}, and a bundle holds none; "
        "make the state an input of forward, and return its new value for the next call"
    )


@pytest.mark.parametrize(
    "body",
    [
        "self.number += 1; count += 1; self.ticks += 1; return self.linear(x)",
        "self.plain_ticks += 1; self.plain.add_(x); return self.linear(x)",
        "self.lazy = x.softmax(-1); self.items.append(self.lazy); return self.lazy * x",
        "if self.lazy is None: self.lazy = torch.arange(4.0).cos(); return x * self.lazy",
        "return x * self.table.setdefault(x.shape, torch.ones(x.shape).tril())",
        "self.buffer[:, 1:3] = x[:, :2]; return self.linear(self.buffer)",
        "self.table.setdefault('sum', torch.zeros(2, 4))[0] += x[0]; return self.linear(x)",
        "self.plain.copy_(x); return self.plain * x",
        "self.number += 1; self.tokens[1:2] = at; return x + self.tokens[:4]",
        "self.line.append(x); self.line.popleft(); next(self.counter); return self.linear(x)",
        "self.items.append(x * 2); if len(self.items) > 500: del self.items[0]; "
        "return self.items[-1]",
    ],
)
def test_what_does_not_reach_a_later_answer_is_no_state(export_code, verdict, body):
    exported = export_code(net(body))
    program = exported.program()
    assert trace(program).operations
    assert verdict(exported, program.module()).passed
    assert exported.cases()[0].exact[0].dtype == torch.float64
