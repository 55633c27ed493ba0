"""Jobs from other fields, whose shapes change at every step. Judge them by the mean. Data are random."""

import functools

import torch
import torch.nn.functional as F
from timing import main
from torch import nn
from torch_jobs import device, draw, seeded, summarise, training


def policy_gradient():
    """One episode of REINFORCE, with an action read at each of its steps."""
    net = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)

    def act():
        choice = torch.distributions.Categorical(net(torch.randn(1, 4).to(device)).softmax(1))
        (action := choice.sample()).item()
        return choice.log_prob(action)

    def loss():
        scores = [act() for _ in range(draw.randint(10, 90))]
        returns = torch.randn(len(scores)).to(device)
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
        return torch.cat([-x * r for x, r in zip(scores, returns, strict=True)]).sum()

    return training(net, loss)


def speech():
    """Two to four seconds of audio, through a spectrogram and an LSTM, to a keyword."""
    layers = nn.Conv1d(257, 256, 5, 2, 2), nn.LSTM(256, 256, bidirectional=True), nn.Linear(512, 35)
    net, window = nn.ModuleList(layers).to(device), torch.hann_window(512).to(device)

    def loss():
        audio = torch.randn(16, draw.randint(32_000, 64_000)).to(device)
        x = torch.stft(audio, 512, 160, window=window, return_complex=True).abs().log1p()
        x = net[1](net[0](x).relu().permute(2, 0, 1))[0]
        return F.cross_entropy(net[2](x.mean(0)), torch.arange(16).to(device))

    return training(net, loss)


def translation():
    """The batch, the source and the target all change in length."""
    model = nn.Transformer(512, 8, 3, 3, batch_first=True)
    net = nn.ModuleList([nn.Embedding(8000, 512), model, nn.Linear(512, 8000)]).to(device)

    def loss():
        batch = draw.randint(24, 64)
        source, target = (
            torch.randint(8000, (batch, draw.randint(16, 64))).to(device) for _ in "ab"
        )
        masks = {
            "tgt_mask": model.generate_square_subsequent_mask(target.shape[1] - 1, device),
            "src_key_padding_mask": source == 0,
        }
        x = net[2](model(net[0](source), net[0](target[:, :-1]), **masks))
        return F.cross_entropy(x.flatten(0, 1), target[:, 1:].flatten(), label_smoothing=0.1)

    return training(net, loss)


def point_cloud():
    """Edges to the nearest neighbours, and then the mean in each voxel that has a point."""
    net = nn.ModuleList([nn.Linear(6, 128), nn.Linear(128, 13)]).to(device)
    steps = torch.tensor([1600, 40, 1]).to(device)

    def loss():
        points = torch.randn(count := draw.randint(2000, 5000), 3).to(device)
        voxels, owner = (
            (((points * 2).floor().long() + 20) * steps).sum(1).unique(return_inverse=True)
        )
        near = points[torch.cdist(points, points).topk(16, largest=False).indices]
        x = net[0](torch.cat([near - points[:, None], near], -1)).relu().amax(1)
        means = x.new_zeros(len(voxels), 128).scatter_reduce(
            0, owner[:, None].expand_as(x), x, "mean"
        )
        return F.cross_entropy(net[1](means[owner]), torch.randint(13, (count,)).to(device))

    return training(net, loss)


def segmentation():
    """A small U-Net, on images of any height and width."""

    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, 1, 1), nn.InstanceNorm2d(after), nn.ReLU())

    net = nn.ModuleList([block(3, 64), block(64, 128), block(192, 64), nn.Conv2d(64, 8, 1)]).to(
        device
    )

    def loss():
        size = draw.randint(150, 300), draw.randint(150, 300)
        fine = net[0](torch.randn(4, 3, *size).to(device))
        coarse = F.interpolate(net[1](F.max_pool2d(fine, 2)), size, mode="bilinear")
        x = net[3](net[2](torch.cat([fine, coarse], 1)))
        return F.cross_entropy(x, torch.randint(8, (4, *size)).to(device))

    return training(net, loss)


def experts():
    """Each of 4,096 tokens goes to two of eight experts."""
    each = (nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)) for _ in range(8))
    net = nn.ModuleList([nn.Linear(512, 8), *each]).to(device)

    def loss():
        x = torch.randn(4096, 512).to(device)
        (shares, chosen), y = net[0](x).softmax(1).topk(2), torch.zeros_like(x)
        for number, expert in enumerate(net[1:]):
            rows, rank = torch.where(chosen == number)
            y.index_add_(0, rows, expert(x[rows]) * shares[rows, rank, None])
        return y.square().mean()

    return training(net, loss)


JOBS = policy_gradient, speech, translation, point_cloud, segmentation, experts

if __name__ == "__main__":
    main({job.__name__: functools.partial(seeded, job) for job in JOBS}, summarise)
