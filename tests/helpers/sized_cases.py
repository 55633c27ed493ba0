"""Functions of one tensor of shape [3, n, m, 8], for which n and m may be anything."""

import torch
import torch.nn.functional as F


def weights(x, *shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count) * 0.7).sin().view(shape).to(x.device, x.dtype) / 3


def image(x):
    return x.permute(0, 3, 1, 2)


def labels(x, count, below):
    return (torch.arange(count) * 7 % below).to(x.device)


def attend(x, **options):
    q, k = x[:, :, 0].unsqueeze(1), x[:, 0].unsqueeze(1)
    return F.scaled_dot_product_attention(q, k, k.cos(), **options)


def recur(x):
    layer = [weights(x, 24, 8), weights(x, 24, 8), weights(x, 24), weights(x, 24)]
    return torch.gru(x[:, :, 0], x.new_zeros(1, 3, 8), layer, True, 1, 0.0, True, False, True)[0]


def written(x):
    y = x.clone()
    y[:, 1:, :-1] = x[:, :-1, 1:] * 2
    y[:, -1] += 1
    return y


def gathered(x):
    rows = x.flatten(0, 2)
    count = 2 * x.shape[1] + 3
    picked = rows[labels(x, count, len(rows))]
    return torch.zeros_like(x[0, 0]).index_add(0, labels(x, count, x.shape[2]), picked)


CASES = {
    "pointwise": lambda x: (x * x[:, :1] + x[:1, :, :1]).tanh(),
    "sums": lambda x: (x.sum(1), x.mean((0, 2)), x.amax(2), x.square().mean(), x.var((0, 1))),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(2), x.logsumexp((1, 2))),
    "norms": lambda x: (F.layer_norm(x, [8]), F.group_norm(image(x), 2), F.rms_norm(x, [8])),
    "batch norm": lambda x: F.batch_norm(image(x), None, None, training=True),
    "triangular solve": lambda x: torch.linalg.solve_triangular(
        weights(x, 8, 8) + 3 * torch.eye(8).to(x), x.mT, upper=False
    ),
    "factorisations": lambda x: (
        torch.linalg.cholesky(y := x.mT @ x / 16 + torch.eye(8).to(x)),
        torch.linalg.inv(y[..., :3, :3]),
    ),
    "moving padding": lambda x: F.pad(
        x, (0, 0, x.shape[2] % 5 - 1, 2, -(x.shape[1] // 4), x.shape[1] % 3)
    ),
    "linear": lambda x: F.linear(x, weights(x, 20, 8), weights(x, 20)).relu(),
    "products": lambda x: (x[..., 0] @ x[..., 1].mT, x[..., 0].mT @ x[..., 1]),
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True),
    "convolution": lambda x: F.conv2d(image(x), weights(x, 4, 8, 3, 3), padding=1),
    "strided": lambda x: F.conv2d(image(x), weights(x, 4, 8, 3, 3), None, 2, 1),
    "depthwise": lambda x: F.conv2d(image(x), weights(x, 8, 1, 3, 3), None, 1, 1, groups=8),
    "transposed": lambda x: F.conv_transpose2d(image(x), weights(x, 8, 2, 2, 2), None, 2),
    "max pool": lambda x: F.max_pool2d(image(x), 3, 2, 1),
    "average pool": lambda x: F.avg_pool2d(image(x), 3, 2, 1, count_include_pad=False),
    "global pool": lambda x: F.adaptive_avg_pool2d(image(x), 1),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(image(x), 3),
    "nearest": lambda x: F.interpolate(image(x), scale_factor=2),
    "bilinear": lambda x: F.interpolate(image(x), (x.shape[2] + 3, 7), mode="bilinear"),
    "padding": lambda x: (F.pad(x, (0, 0, 1, 2, 3, 0)), F.pad(image(x), (1, 1, 0, 2), "replicate")),
    "cat": lambda x: (torch.cat([x, x[:, :1], x * 2], 1), torch.stack([x, -x], 2)),
    "slices": lambda x: (x[:, 1:] * 2, x[:, -1].sin(), x[:, :, ::2] + 1, x.flip(1, 2)),
    "transposes": lambda x: x.transpose(1, 2).reshape(3, -1).cos(),
    "written": written,
    "roll": lambda x: (x.roll(3, 1), x.roll(x.shape[1] // 2, 2)),
    "triangles": lambda x: (x[..., 0].tril(), x[..., 1].triu(x.shape[1] - x.shape[2])),
    "scans": lambda x: (x.cumsum(1), (x / 9 + 1).cumprod(2), x.cummax(1)[0]),
    "sorting": lambda x: (x.sort(1)[0], x.flatten(1).topk(4)[0], x.argmax(2), x.median(1)[0]),
    "gathered": gathered,
    "masked": lambda x: x[x[..., 0] > -1].square().mean(0),
    "loss": lambda x: F.cross_entropy(x.flatten(0, 2), labels(x, x.numel() // 8, 8)),
    "positions": lambda x: x * torch.arange(x.shape[2], device=x.device)[:, None] / x.shape[1],
    "repeated": lambda x: (x.repeat(1, 2, 1, 1), x.repeat_interleave(2, 2)),
    "recurrent": recur,
}


def with_gradient(function, x):
    x = x.requires_grad_()
    results = y if isinstance(y := function(x), tuple) else (y,)
    sum(y.sin().sum() for y in results if y.requires_grad).backward()
    return *(y.detach() for y in results), x.grad
