"""Gradients, writes, aliases and modes, each against the same function in eager PyTorch."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import scheduler
from scheduler.frontends.dynamo import variants
from scheduler.planner import cutting
from tests.emulator import counters
from tests.support.compiled import check_model, compiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def _many_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_PIECE_BYTES", 64)


class Tied(nn.Module):
    """Its table gets a gradient at both ends of the backward pass, and `other` only from the last result."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)
        self.inner, self.other = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, ids):
        x = self.table(ids)
        x = self.norm(x + functional.gelu(self.inner(x)))
        logits = x @ self.table.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits, self.other(x).exp()


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters()}


def assert_same_training(use, model=None):
    model = model or Tied()
    twin, ids = copy.deepcopy(model), torch.randint(9, (2, 3, 5))
    with scheduler.record_plans() as plans:
        use(compiled(model), ids)
    use(twin, ids)
    assert_close(gradients_of(model), gradients_of(twin), rtol=1e-4, atol=1e-4)
    return plans


@pytest.mark.usefixtures("_many_pieces")
def test_any_use_of_the_results_gives_eagers_gradients():
    def only_the_loss(f, ids):
        f(ids[0])[0].backward()

    def several_forwards(f, ids):
        first, second = f(ids[0]), f(ids[1])
        (first[1].square().sum() + second[0] + second[2].sum()).backward()

    def twice_through_one_graph(f, ids):
        loss, logits, last = f(ids[0])
        last.sum().backward(retain_graph=True)
        (loss + logits.mT.contiguous().cumsum(0).mean()).backward()

    def with_hooks_that_change_strides(f, ids):
        def unpack(saved):
            return saved.mT.contiguous().mT if saved.ndim > 1 else saved

        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), unpack):
            results = f(ids[0])
        sum(each.sum() for each in results).backward()

    assert len(assert_same_training(only_the_loss)) > 4
    for use in (several_forwards, twice_through_one_graph, with_hooks_that_change_strides):
        assert_same_training(use)


def test_an_unused_result_spreads_no_nan():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    compiled(lambda x: (x * 2, x.sqrt()))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_an_unused_op_with_several_gradients_gives_none():
    q, k, v = (torch.randn(1, 1, 4, 4, requires_grad=True) for _ in range(3))
    fast = compiled(lambda q, k, v: (functional.scaled_dot_product_attention(q, k, v), q.sin()))
    fast(q, k, v)[1].sum().backward()
    assert_close([q.grad, k.grad, v.grad], [q.cos(), None, None])


def test_a_hook_sees_the_uses_that_came_before_it():
    def function(x):
        h, g = x.tanh(), x + 1
        g[0] *= 2
        k = h * h * g
        h.register_hook(lambda gradient: gradient * 2)
        g.retain_grad()
        return (k + h + g).sum(), g

    def gradients(f):
        x = torch.arange(3.0, requires_grad=True)
        y, g = f(x)
        y.backward()
        return x.grad, g.grad

    assert_close(gradients(compiled(function)), gradients(function))


@pytest.mark.parametrize("has_gradient", [False, True])
def test_only_the_writes_that_eager_counts_are_counted(has_gradient):
    def function(norm, x):
        norm.weight.data[1:].clamp_(max=0.5)
        norm.bias.detach().add_(1)
        return norm(x)

    def outcome(f):
        norm = nn.BatchNorm1d(3)
        before = [each._version for each in norm.state_dict().values()]
        with torch.set_grad_enabled(has_gradient):
            y = f(norm, torch.arange(6.0).view(2, 3))
        return (
            y,
            norm.state_dict(),
            [*map(int.__lt__, before, (x._version for x in norm.state_dict().values()))],
        )

    assert_close(outcome(compiled(function)), outcome(function))


def test_a_copy_of_an_inference_tensor_can_be_saved():
    def function(x, w):
        with torch.inference_mode():
            y = x.exp()
        return (y.clone() * w).sum()

    x, w = torch.randn(3), torch.randn(3, requires_grad=True)
    compiled(function)(x, w).backward()
    assert_close(w.grad, x.exp())


def test_a_tensor_that_gives_only_its_shape_or_type_gets_no_gradient():
    x, w = torch.ones(3, requires_grad=True), torch.ones(2, 3, dtype=torch.float64, requires_grad=True)
    y, plain = compiled(lambda x, w: (x.expand_as(w).type_as(w) * 2, x.detach().to(w)))(x, w)
    y.sum().backward()
    assert (x.grad.tolist(), w.grad, plain.requires_grad) == ([4] * 3, None, False)


def test_autograd_guards_and_frees_what_is_saved():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    fast = compiled(lambda x: layer(x).tanh())
    y = fast(x)
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="is_grads_batched=True"):
        torch.autograd.grad(fast(x), x, torch.ones(4, 2, 3), is_grads_batched=True)
    (y := fast(x)).sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()
    gc.disable()
    try:
        result = weakref.ref(fast(x))
        assert result() is None
    finally:
        gc.enable()


def writes_an_input(a, b):
    a[1:].mul_(b[:-1])
    return a.sin() + b


def gives_views(a, b):
    c = (a * b).T
    return a[0], c, c[1:].detach(), b, c.unbind()[2], a.expand_as(b)


def writes_and_gives_views(a, b):
    row = a[0]
    a.add_(b).relu_()
    c = a + 1
    part = c[:, :2]
    part *= 3
    return row, part, c, c.clone()


def writes_without_a_gradient(a, b):
    with torch.no_grad():
        b -= 1
    return (a * b).tanh()


def overwrites_what_only_we_would_save(a, b):
    c = a / (b.abs() + 1)
    with torch.no_grad():
        c[0] += 1
    return c * 2, a[:0] + b[:0]


def changes_a_shape_in_place(a, b):
    c = a * b
    c.unsqueeze_(0).transpose_(1, 2)
    return c.cos(), c


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        writes_an_input,
        gives_views,
        writes_and_gives_views,
        writes_without_a_gradient,
        overwrites_what_only_we_would_save,
        changes_a_shape_in_place,
    ],
)
def test_writes_and_aliases(function, has_gradient):
    def outcome(f, operands_of):
        torch.manual_seed(0)
        leaf = torch.randn(2, 4, 4, requires_grad=has_gradient)
        operands = operands_of(leaf * 1)
        results = f(*operands)
        tensors = [*operands, *((results,) if torch.is_tensor(results) else results)]
        shared = [[torch._C._is_alias_of(a, b) for a in tensors] for b in tensors]
        if has_gradient:
            sum((each * each).sum() for each in tensors).backward()
        return tensors, leaf.grad, shared, [(each.stride(), each.requires_grad) for each in tensors]

    forms = [lambda x: (x[0].clone(), x[1].clone().T)]
    if not has_gradient:
        forms += [lambda x: (x[0, :, ::2].repeat(1, 4)[:, ::2], x[1, 0].expand(4, 4).clone())]
    for operands_of in forms:
        ours, theirs = outcome(compiled(function, dynamic=False), operands_of), outcome(function, operands_of)
        assert_close(ours[:2], theirs[:2])
        assert ours[2:] == theirs[2:]


def test_inputs_that_overlap_see_each_others_writes():
    def function(a, b):
        a.mul_(2)
        c = b + 1
        b.add_(c)
        return a + b

    fast = compiled(function)
    for start in (4, 2, 4):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        assert_close(fast(ours[:4], ours[start:][:4]), function(theirs[:4], theirs[start:][:4]))
        assert_close(ours, theirs)


def test_a_cache_is_written_where_it_lies():
    def function(cache, at, x):
        cache.index_copy_(0, at, x)
        return cache.sum(0)

    cache, version = torch.zeros(4096, 8), 0
    with scheduler.record_plans() as plans:
        total = compiled(function)(cache, torch.tensor([7]), torch.ones(1, 8))
    assert total.tolist() == cache[7].tolist() == [1] * 8
    assert cache._version > version
    assert plans[0].memory.arena < cache.nbytes // 4


def test_an_image_that_is_written_keeps_its_strides():
    def function(x, w):
        x[[0, -1], [0, 0]] += 3
        return functional.conv2d(x, w)

    ours, w = torch.randn(3, 5, 4, 2), torch.randn(2, 5, 2, 2)
    theirs = ours.clone()
    assert_close([compiled(function)(ours, w), ours], [function(theirs, w), theirs], rtol=1e-4, atol=1e-4)


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1))


@pytest.mark.usefixtures("_many_pieces")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_norm_in_both_layouts(device, monkeypatch):
    """On "cuda" the plans run on the GPU, and the tensors go through copies."""
    monkeypatch.setattr(variants, "arena_on", lambda _, arena_on=variants.arena_on: arena_on(device))
    model, x = convolutional(), torch.randn(2, 3, 6, 6)
    batches = [{"input": x}, {"input": x.contiguous(memory_format=torch.channels_last)}]
    assert check_model(model, *batches, dynamic=False)[0].device.startswith(device)
    with torch.inference_mode():
        check_model(model, *batches[:1])


def test_autocast_gives_eagers_types():
    def function(x, w):
        y = functional.linear(x, w).relu()
        with torch.autocast("cpu", enabled=False):
            exact = x @ w.T
        return torch.einsum("ij,kj->ik", x, w), y, exact, functional.mse_loss(y, exact)

    x, w = torch.randn(4, 8), torch.randn(5, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = compiled(function)(x, w), function(x, w)
    assert_close(ours, theirs, rtol=2e-2, atol=2e-2)
    assert_close(ours[2], theirs[2])
    gradients = [torch.autograd.grad(sum(y.float().sum() for y in each), w) for each in (ours, theirs)]
    assert_close(*gradients, rtol=2e-2, atol=5e-2)
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_dropout_follows_the_seed_and_a_checkpoint_draws_it_again():
    def function(x):
        return checkpoint(lambda x: functional.dropout(x.exp()), x, use_reentrant=False)

    fast, x = compiled(function), torch.randn(1000, requires_grad=True)
    torch.manual_seed(1)
    with scheduler.record_plans() as plans:
        first, second = fast(x), fast(x)
        first.sum().backward()
    assert len(plans) == 4
    assert_close(x.grad, first)
    assert 400 < (first == 0).sum() < 600
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_checkpoint_around_calls_with_a_float_that_varies(dynamic):
    def function(x, scale):
        return (x @ x).tanh() * scale

    def gradient(f):
        total = sum(checkpoint(f, x, scale, use_reentrant=False).sum() for scale in (0.5, 1.5, 2.5))
        return torch.autograd.grad(total, x)

    x = torch.randn(4, 4, requires_grad=True)
    assert_close(gradient(compiled(function, dynamic)), gradient(function))


def test_a_checkpoint_keeps_its_contexts():
    def policy(context, op, *arguments, **keywords):
        asked.append(op)
        return False

    def function(x):
        return checkpoint(lambda x: functional.dropout(x.exp()), x, use_reentrant=False, context_fn=contexts)

    x, asked = torch.randn(100, requires_grad=True), []
    contexts = partial(create_selective_checkpoint_contexts, policy)
    with pytest.warns(RuntimeWarning, match="has a context_fn, in the compiled code at test_like_eager"):
        compiled(function, strict=False)(x)
    asked.clear()
    (y := compiled(function, strict=False)(x)).sum().backward()
    assert torch.ops.aten.exp.default in asked
    assert_close(x.grad, y)


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_layers(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 12, 0, activation, norm_first=norm_first, batch_first=True
    ).eval()
    x, padded = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[2], [4]])
    later = torch.ones(5, 5).triu(1).bool()

    def function(x):
        y = layer(x, later if norm_first else None, padded)
        return layer.self_attn(y, y, y, padded, need_weights=norm_first, average_attn_weights=False)

    with torch.no_grad():
        assert_close(compiled(function)(x), function(x))


@pytest.mark.gpu
@pytest.mark.usefixtures("_many_pieces")
def test_pytorchs_own_gpu_tensors():
    if counters.is_emulated() or not torch.cuda.is_available():
        pytest.skip("PyTorch cannot use this GPU")
    x = torch.randn(2 * 3 * 6 * 6 + 1, device="cuda")[1:].view(2, 3, 6, 6)  # It is not aligned.
    with torch.backends.cudnn.flags(enabled=False), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        assert check_model(convolutional().cuda(), {"input": x})[0].device.startswith("cuda")
        check_model(Tied().cuda(), {"ids": torch.randint(9, (3, 5), device="cuda")})
        with torch.no_grad():
            check_model(convolutional().cuda().eval(), {"input": x}, freeze=True)
            assert_close(compiled(lambda x: (x.cpu() + 1).cuda() * torch.tensor(2.0))(x), (x + 1) * 2)
            assert_close(compiled(writes_an_input)(x.clone(), x), writes_an_input(x.clone(), x))
