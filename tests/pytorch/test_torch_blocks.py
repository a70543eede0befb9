"""Every kind of module's block, against the explicit Fisher matrix."""

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Independent, Normal
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch_helpers import (
    Net,
    approximation,
    blocks_of,
    estimated,
    explicit_fisher,
    mlp,
    unit_normal,
    within_blocks,
)

from acktr.errors import CurvatureWarning, InputError
from acktr.torch import KFAC

pytestmark = pytest.mark.usefixtures("double")
FULL = dict.fromkeys(("dense", "conv", "depthwise", "scale_shift"), "full")


def plain(net, x):
    return net.layer(x)


def first_output(net, x):
    return net.layer(x)[0]


def time_first(net, x):
    return net.layer(x.transpose(0, 1))[0].transpose(0, 1)


def packed(net, x):
    sequences = pack_padded_sequence(x, [2, 4, 1][: len(x)], batch_first=True, enforce_sorted=False)
    outputs, (_, cell) = net.layer(sequences)
    return torch.cat([pad_packed_sequence(outputs, batch_first=True)[0].sum(1), *cell], dim=1)


def unrolled(net, x):
    state = None
    for step in x.unbind(1):
        state = net.layer(step, state)
    return state if isinstance(state, torch.Tensor) else torch.cat(state, dim=1)


def attend(net, x):
    padding = torch.arange(x.shape[1]).expand(len(x), -1) > torch.arange(1, len(x) + 1)[:, None]
    return net.layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]


def attend_across(net, x):
    x = x.transpose(0, 1)
    output, attention = net.layer(x[:2], x[..., :3], x[..., 2:])
    return torch.cat([output.transpose(0, 1).flatten(1), attention.flatten(1)], dim=1)


def with_averages(norm):
    """In evaluation mode, in which batch normalisation does not mix examples."""
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


# The module, the shape of one example, and how it is called.
LAYERS = {
    "linear": (lambda: nn.Linear(3, 2), [3], plain),
    "linear without bias": (lambda: nn.Linear(3, 2, bias=False), [3], plain),
    "linear of rank 4": (lambda: nn.Linear(3, 2), [2, 2, 3], plain),
    "linear, time first": (lambda: nn.Linear(3, 2), [4, 3], lambda n, x: n.layer(x.transpose(0, 1)).sum(0)),
    "linear used twice": (lambda: nn.Linear(3, 3), [3], lambda n, x: n.layer(n.layer(x).tanh())),
    "linear by keyword": (lambda: nn.Linear(3, 2), [3], lambda n, x: n.layer(input=x)),
    "linear, then in place": (lambda: nn.Linear(3, 4), [2, 3], lambda n, x: n.layer(x).mul_(2).relu_()),
    "conv1d": (lambda: nn.Conv1d(2, 2, 3, stride=2, padding=1), [2, 6], plain),
    "conv1d, circular": (lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), [2, 4], plain),
    "conv2d, strided": (lambda: nn.Conv2d(2, 2, (3, 2), stride=(2, 1), padding=(1, 0)), [2, 5, 3], plain),
    "conv2d, dilated": (lambda: nn.Conv2d(1, 2, 2, dilation=2, padding="same"), [1, 3, 4], plain),
    "conv2d, grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), [4, 3, 2], plain),
    "conv2d, depthwise": (lambda: nn.Conv2d(2, 4, 2, groups=2), [2, 3, 3], plain),
    "conv2d, then in place": (lambda: nn.Conv2d(2, 2, 2), [2, 3, 3], lambda n, x: n.layer(x).relu_()),
    "conv3d": (lambda: nn.Conv3d(2, 2, (2, 1, 2)), [2, 3, 2, 2], plain),
    "layer norm": (lambda: nn.LayerNorm(3), [2, 3], plain),
    "layer norm of two axes": (lambda: nn.LayerNorm([2, 3]), [2, 3], plain),
    "rms norm": (lambda: nn.RMSNorm(3), [3], plain),
    "group norm": (lambda: nn.GroupNorm(2, 4), [4, 3], plain),
    "instance norm": (lambda: nn.InstanceNorm2d(2, affine=True), [2, 2, 2], plain),
    "batch norm 1d": (lambda: with_averages(nn.BatchNorm1d(3)), [3], plain),
    "batch norm 2d": (lambda: with_averages(nn.BatchNorm2d(2)), [2, 2, 2], plain),
    "self-attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), [4, 4], attend),
    "cross-attention": (lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=2), [4, 4], attend_across),
    "rnn": (lambda: nn.RNN(2, 2, nonlinearity="relu", batch_first=True), [4, 2], first_output),
    "gru, two layers": (lambda: nn.GRU(2, 2, num_layers=2), [4, 2], time_first),
    "lstm": (lambda: nn.LSTM(2, 2, batch_first=True), [4, 2], first_output),
    "lstm, projected": (lambda: nn.LSTM(2, 3, proj_size=1), [4, 2], time_first),
    "lstm, packed, both ways": (lambda: nn.LSTM(1, 2, bidirectional=True), [4, 1], packed),
    "lstm cell": (lambda: nn.LSTMCell(2, 2), [3, 2], unrolled),
    "gru cell": (lambda: nn.GRUCell(2, 2), [3, 2], unrolled),
}


def build(name, examples):
    """The layer under three classes, whose Fisher differs from one example to the next."""
    make, shape, call = LAYERS[name]
    model, x = Net(call, layer=make()), torch.randn(examples, *shape)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.7)
    mixing = torch.randn(model(x)[0].numel(), 3) / 2
    return model, lambda: [Categorical(logits=model(x).flatten(1) @ mixing)]


def fisher_of(model, predict):
    with sdpa_kernel(SDPBackend.MATH):  # the fused attention has no second derivative
        return explicit_fisher(model, predict)


@pytest.mark.parametrize("name", LAYERS)
def test_a_full_block_is_the_layers_part_of_the_fisher(name):
    model, predict = build(name, examples=3)
    optimizer = estimated(model, predict, default_blocks=FULL)
    assert {block for _, block in blocks_of(optimizer).values()} == {"full"}
    fisher = within_blocks(fisher_of(model, predict), optimizer, model)
    assert fisher.abs().max() > 1e-3
    assert_close(approximation(optimizer, model), fisher)


@pytest.mark.parametrize("name", LAYERS)
def test_the_default_block_is_kronecker_or_for_a_norm_the_fishers_diagonal(name):
    model, predict = build(name, examples=3)
    optimizer = estimated(model, predict)
    if "norm" in name:
        assert_close(approximation(optimizer, model), fisher_of(model, predict).diag().diag())
    else:
        assert {block for _, block in blocks_of(optimizer).values()} == {"kronecker"}


ONE_ROW = {
    "linear": (lambda: nn.Linear(3, 2), [3], plain),
    "conv1d": (lambda: nn.Conv1d(2, 3, 2, dilation=2), [2, 3], plain),
    "conv2d": (lambda: nn.Conv2d(2, 3, (2, 3), stride=3, padding=(0, 1)), [2, 2, 2], plain),
    "lstm": (lambda: nn.LSTM(2, 2, batch_first=True), [1, 2], first_output),
    "gru": (lambda: nn.GRU(2, 2), [1, 2], time_first),
    "lstm cell": (lambda: nn.LSTMCell(2, 2), [2], lambda n, x: n.layer(x, (x.cos(), x.sin()))[0]),
    "gru cell": (lambda: nn.GRUCell(2, 2), [2], lambda n, x: n.layer(x, x.cos())),
    "attention": (lambda: nn.MultiheadAttention(2, 1, batch_first=True), [1, 2], attend),
}


@pytest.mark.parametrize("name", ONE_ROW)
def test_a_kronecker_block_is_exact_for_a_single_row(name):
    make, shape, call = ONE_ROW[name]
    model, x = Net(call, layer=make()), torch.randn(1, *shape)

    def predict():
        return [Categorical(logits=model(x).flatten(1))]

    optimizer = estimated(model, predict)
    assert_close(approximation(optimizer, model), within_blocks(fisher_of(model, predict), optimizer, model))


@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith("conv") and "place" not in name])
def test_a_convolutions_kronecker_block_is_exact_under_a_squared_error(name):
    """Then g is independent of a, and of the g at other locations."""
    make, shape, call = LAYERS[name]
    model, x = Net(call, layer=make()), torch.randn(3, *shape)
    optimizer = estimated(model, lambda: [unit_normal(model(x))])
    assert_close(approximation(optimizer, model), explicit_fisher(model, lambda: [unit_normal(model(x))]))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"sparse": True}])
def test_an_embeddings_block_is_exact_under_a_squared_error(options):
    model, ids, mixing = nn.Embedding(5, 2, **options), torch.randint(4, [6, 3]), torch.randn(2, 2)

    def predict():
        return [unit_normal(model(ids) @ mixing)]

    found = approximation(estimated(model, predict), model)
    model.sparse = False
    assert_close(found, explicit_fisher(model, predict))


def test_two_modules_that_share_a_weight_share_its_block():
    model = Net(lambda net, x: net.b(net.a(x).tanh()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    model.b.weight, x = model.a.weight, torch.randn(4, 3)

    def predict():
        return [Categorical(logits=model(x))]

    optimizer = estimated(model, predict, default_blocks=FULL)
    assert set(blocks_of(optimizer)) == {"a.weight", "a.bias", "b.bias"}
    assert_close(approximation(optimizer, model), within_blocks(fisher_of(model, predict), optimizer, model))


HEADS = {
    "categorical": lambda net, y: [Categorical(logits=y)],
    "categorical from probabilities": lambda net, y: [Categorical(y.softmax(-1))],
    "masked categorical": lambda net, y: [Categorical(logits=y + torch.tensor([0, -1e30, 0, 0]))],
    "categorical for each step": lambda net, y: [Categorical(logits=y.view(-1, 2, 2))],
    "bernoulli": lambda net, y: [Bernoulli(logits=y)],
    "bernoulli from probabilities": lambda net, y: [Independent(Bernoulli(y.sigmoid()), 1)],
    "normal": lambda net, y: [Normal(y, 0.5)],
    "normal with a learned scale": lambda net, y: [Independent(Normal(y[:, :2], y[:, 2:].exp()), 1)],
    "policy and value": lambda net, y: [Categorical(logits=y[:, :3]), Normal(y[:, 3], 2)],
    "heads of other shapes": lambda net, y: [Normal(y[:, :2], 1), Categorical(logits=y[:, 2:])],
}


def under(head):
    model, x = mlp((2, 2, 4)), torch.randn(5, 2)
    return model, lambda: HEADS[head](model, model(x))


@pytest.mark.parametrize("head", [head for head in HEADS if "each step" not in head])
def test_a_distribution_gives_its_fisher(head):
    """With several predictions for an example, only the expectation is exact, as the next test shows."""
    model, predict = under(head)
    optimizer = estimated(model, predict, default_blocks=FULL)
    assert_close(approximation(optimizer, model), within_blocks(fisher_of(model, predict), optimizer, model))


@pytest.mark.parametrize("mode", ["gradients", "curvature_prop", "exact"])
@pytest.mark.parametrize("head", HEADS)
def test_a_mode_tends_to_the_fisher(head, mode):
    model, x = mlp((2, 2, 4)), torch.randn(5, 2)
    many = x.repeat(8000, 1)
    optimizer = estimated(
        model, lambda: HEADS[head](model, model(many)), estimation_mode=mode, default_blocks=FULL
    )
    fisher = within_blocks(fisher_of(model, lambda: HEADS[head](model, model(x))), optimizer, model)
    assert (approximation(optimizer, model) - fisher).norm() < 0.05 * fisher.norm()


def test_the_gradients_mode_takes_any_distribution():
    model, x = mlp((2, 2, 2)), torch.randn(5, 2)

    def beta(x):
        return [Beta(*(1 + functional.softplus(model(x))).unbind(1))]

    optimizer = estimated(
        model, lambda: beta(x.repeat(8000, 1)), estimation_mode="gradients", default_blocks=FULL
    )
    fisher = within_blocks(fisher_of(model, lambda: beta(x)), optimizer, model)
    assert (approximation(optimizer, model) - fisher).norm() < 0.05 * fisher.norm()
    with pytest.raises(InputError, match="not Beta"):
        estimated(model, lambda: beta(x))


SCALES = {
    "exp": ([2], lambda log_std, mean: log_std.exp()),
    "expanded, as in CleanRL": ([1, 2], lambda log_std, mean: log_std.expand_as(mean).exp()),
    "times ones, as in Stable-Baselines3": ([2], lambda log_std, mean: torch.ones_like(mean) * log_std.exp()),
    "softplus": ([2], lambda raw, mean: functional.softplus(raw)),
    "one for all actions": ([], lambda log_std, mean: log_std.exp()),
}


@pytest.mark.parametrize("name", SCALES)
def test_a_free_log_std_gets_a_full_block(name):
    shape, scale = SCALES[name]
    model, x = Net(plain, layer=nn.Linear(3, 2), log_std=nn.Parameter(torch.randn(shape))), torch.randn(4, 3)

    def predict():
        mean = model(x)
        return [Independent(Normal(mean, scale(model.log_std, mean)), 1)]

    optimizer = estimated(model, predict)
    assert blocks_of(optimizer)["log_std"] == ("bias", "full")
    assert_close(approximation(optimizer, model), fisher_of(model, predict))


UNKNOWN = {
    "layer.weight": lambda: Net(
        lambda n, x: n.layer(x[..., None]), layer=nn.ConvTranspose1d(3, 2, 2, bias=False)
    ),
    "gain": lambda: Net(
        lambda n, x: n.layer(x) * n.gain, layer=nn.Linear(3, 2), gain=nn.Parameter(torch.ones(2))
    ),
    "tied.weight": lambda: Net(lambda n, x: n.tied(x) @ n.tied.weight, tied=nn.Linear(3, 2, bias=False)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_anything_else_gets_a_diagonal_and_a_warning_that_names_it(name):
    model, x = UNKNOWN[name](), torch.randn(1, 3)

    def predict():
        return [unit_normal(model(x))]

    with pytest.warns(CurvatureWarning, match=f"^{name} gets a diagonal") as caught:
        optimizer = estimated(model, predict)
    assert len(caught) == 1
    assert blocks_of(optimizer)[name] == ("opaque", "naive_diagonal")
    assert_close(approximation(optimizer, model).diag(), fisher_of(model, predict).diag())
    estimated(model, predict, blocks={name: "naive_diagonal"})  # a choice of one's own needs no warning


def test_a_weight_that_is_computed_gets_a_diagonal():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    with pytest.warns(CurvatureWarning):
        optimizer = estimated(model, lambda: [unit_normal(model(torch.randn(4, 3)))])
    assert set(blocks_of(optimizer).values()) == {("opaque", "naive_diagonal")}


STOCK = {
    "transformer": lambda: nn.Sequential(
        nn.Embedding(7, 8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True), nn.Flatten()
    ),
    "batch norm": lambda: nn.Sequential(
        nn.Embedding(7, 8), nn.Conv1d(4, 3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Flatten()
    ),
    "lstm with dropout": lambda: Net(
        lambda n, x: n.lstm(n.table(x))[0][:, -1],
        table=nn.Embedding(7, 8),
        lstm=nn.LSTM(8, 8, 2, dropout=0.2, batch_first=True),
    ),
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_model_passes_the_self_check_and_learns(name):
    trunk, x = STOCK[name](), torch.randint(7, [64, 4])
    model, y = nn.Sequential(trunk, nn.Linear(trunk(x).shape[1], 2)), (x[:, 0] > x[:, -1]).long()
    optimizer = KFAC(model, max_kl=0.03)
    for _ in range(100):
        optimizer.zero_grad()
        prediction = Categorical(logits=model(x))
        optimizer.update_statistics(prediction)
        (-prediction.log_prob(y).mean()).backward()
        optimizer.step()
    assert functional.cross_entropy(model.eval()(x), y) < 0.1


def test_the_self_check_names_a_layer_whose_gradient_is_not_its_own():
    model, x = mlp(), torch.randn(6, 4)
    model[2].weight.register_hook(lambda gradient: -gradient)
    with pytest.raises(InputError, match=r"2\.weight \+ 2\.bias: .* do not reproduce"):
        estimated(model, lambda: [Categorical(logits=model(x))])


@pytest.mark.parametrize("name", ["conv2d, grouped", "conv2d, strided", "lstm, packed, both ways"])
def test_products_in_parts_give_the_same_factors(name, monkeypatch):
    model, predict = build(name, examples=3)
    whole = approximation(estimated(model, predict), model)
    monkeypatch.setattr("acktr.torch.engine._PART_SIZE", 1)
    monkeypatch.setattr("acktr.torch.arrays._LEAST_HALVED", 3)
    assert_close(approximation(estimated(model, predict), model), whole)


def test_a_subsample_keeps_the_expectation():
    model, x = mlp(), torch.randn(5, 4).repeat(4000, 1)

    def curvature(**options):
        return approximation(estimated(model, lambda: [Categorical(logits=model(x))], **options), model)

    assert 0 < (curvature(subsample=5000) - curvature()).norm() < 0.05 * curvature().norm()
