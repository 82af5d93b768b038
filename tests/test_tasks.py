"""Each task's score for a sample, and the bound that comes of such scores."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import subgraph_extract as se
from subgraph_extract.analysis import detections
from subgraph_extract.analysis.confidence import Ratio
from subgraph_extract.analysis.tasks import by_sample, task_for
from subgraph_extract.extract.extraction import program_of

from .helpers import Net, images


def task_of(task, forward, x=None):
    parts = {"conv": nn.Conv2d(3, 4, 1), "one": nn.Conv2d(3, 1, 1), "fc": nn.Linear(8, 4)}
    model, x = Net(forward, rgb=nn.Conv2d(3, 3, 1), **parts), images() if x is None else x
    with torch.no_grad():
        return task_for(task, program_of(model, x).tape, by_sample(model(x), len(x)))


@pytest.mark.parametrize(
    "forward, name",
    [
        (lambda m, x: m.conv(x).mean((2, 3)), "classes"),
        (lambda m, x: m.conv(x).mean((2, 3)).softmax(1), "classes"),
        (lambda m, x: m.conv(x).mean((2, 3)).argmax(1), "classes"),
        (lambda m, x: {"features": x.relu(), "probs": m.fc(x[:, 0, 0]).softmax(1)}, "classes"),
        (lambda m, x: {"out": F.interpolate(m.conv(x), scale_factor=2)}, "pixels"),
        (lambda m, x: m.conv(x).argmax(1), "pixels"),
        (lambda m, x: m.fc(x[:, 0]), "pixels"),
        (lambda m, x: m.conv(x).relu(), None),
        (lambda m, x: m.rgb(x), None),
        (lambda m, x: {"logits": m.fc(x[:, 0, 0]), "seg": m.conv(x)}, None),
        (lambda m, x: m.one(x).mean((2, 3)), None),
        (lambda m, x: {"last_hidden_state": m.fc(x[:, 0])}, None),
        (lambda m, x: {"logits": m.fc(x[:, 0]), "pred_boxes": m.fc(x[:, 1])}, None),
    ],
)
def test_the_task_is_told_or_asked_for(forward, name):
    if name is None:
        with pytest.raises(se.ExtractionError, match="'pixels', 'detections', 'embeddings'"):
            task_of(None, forward)
    else:
        assert task_of(None, forward).name == name


def test_masks_overlap_class_by_class_and_background_hides_nothing():
    def masks(*rows):
        return F.one_hot(torch.tensor([[rows]]), 4).movedim(-1, 1).float()

    truth = masks(0, 0, 0, 0, 0, 1, 1, 2)
    model = nn.Conv2d(3, 4, 1)
    score = task_for("pixels", program_of(model, images()).tape, [truth]).score
    assert score(truth, masks(0, 0, 0, 0, 0, 0, 1, 2), None) == (0.5 + 1) / 2
    assert score(truth, masks(*[0] * 8), None) == 0
    assert score(masks(*[0] * 8), masks(*[0] * 8), None) is None
    assert score(truth, masks(0, 0, 0, 0, 0, 1, 1, 3), torch.arange(8)[None] < 7) == 1


@pytest.mark.parametrize("finish, low, high", [(lambda y: y, -0.1, 0.1), (torch.sigmoid, 0.4, 0.6)])
def test_labels_from_logits_and_from_probabilities(finish, low, high):
    score = task_of("labels", lambda m, x: finish(9 * m.fc(x[:, 0, 0]))).score
    truth = torch.tensor([[low, high, high, low]])
    assert score(truth, truth + 0.05, None) == 1 and score(truth, truth.roll(1), None) == 0


def test_embeddings_are_pooled_over_the_mask():
    score, truth = task_of("embeddings", lambda m, x: m.fc(x[:, 0])).score, torch.randn(1, 8, 4)
    other, mask = truth + torch.randn(1, 8, 4), torch.arange(8)[None] < 5
    wanted = torch.cosine_similarity(truth[:, :5].mean(1), other[:, :5].mean(1))
    assert score(truth, other, mask) == pytest.approx(float(wanted))


BOXES = torch.tensor([[10.0, 10, 8, 8], [40, 40, 10, 10], [70, 20, 6, 6]]).repeat(3, 1)
CLASSES = torch.tensor([0, 1, 2] * 3)


def corners(boxes):
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


def scores(sure, classes):
    return F.one_hot(classes, 3) * sure[:, None]


LAYOUTS = {
    "DETR": lambda b, s, c: {
        "logits": torch.cat([scores(s, c), 1 - s[:, None]], 1)[None].add(1e-6).log(),
        "pred_boxes": b[None] / 100,
    },
    "later DETRs": lambda b, s, c: (scores(s, c)[None].logit(1e-6), b[None]),
    "YOLOv8": lambda b, s, c: torch.cat([b, scores(s, c)], 1).T[None],
    "YOLOv5": lambda b, s, c: torch.cat([b, s[:, None], F.one_hot(c, 3) * 0.99], 1)[None],
    "end to end": lambda b, s, c: torch.cat([corners(b), s[:, None], c[:, None]], 1)[None],
    "torchvision": lambda b, s, c: [{"boxes": corners(b), "labels": c, "scores": s}],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_detections(name):
    make, sure = LAYOUTS[name], torch.tensor([0.9] * 3 + [0.1] * 6)
    read = detections.reader_for([truth := make(BOXES, sure, CLASSES)])

    def f1(boxes=BOXES, sure=sure, classes=CLASSES):
        return detections.f1(read(truth), read(make(boxes, sure, classes)))

    assert f1(BOXES + 0.5) == 1 and f1(BOXES + torch.tensor([5.0, 0, 0, 0])) == 0
    assert f1(sure=sure * (torch.arange(9) > 0)) == 0.8 and f1(classes=CLASSES.roll(1)) == 0
    assert f1(sure=sure + 0.5 * (sure < 0.5)) == (1 if "YOLO" in name else 0.5)
    nothing = read(make(BOXES, 0.1 * sure, CLASSES))
    assert detections.f1(nothing, nothing) is None and detections.f1(read(truth), nothing) == 0


@pytest.mark.parametrize("finish", [torch.sigmoid, lambda y: y])
def test_a_common_last_class_is_not_taken_for_no_object(finish):
    logits = torch.tensor([-7.0, -6, -5]).repeat(1, 9, 1)
    logits[0, 0, 2] = 3
    result = {"logits": finish(logits), "pred_boxes": BOXES[None]}
    assert detections.reader_for([result])(result).classes.tolist() == [2]


def test_the_bound_of_a_count_is_clopper_and_pearsons():
    ratio = Ratio.mean([1.0] * 120 + [0.0] * 8, 0.0)
    assert ratio.least(0.05) == pytest.approx(stats.beta.ppf(0.05, 120, 9), abs=0.003)
    needed = ratio.samples_to_show(0.92, 0.05)
    assert stats.beta.ppf(0.05, needed * 120 / 128, needed * 8 / 128 + 1) == pytest.approx(
        0.92, abs=0.002
    )
    assert ratio.samples_to_show(ratio.value, 0.05) is None


@pytest.mark.parametrize("count", [32, 512])
def test_the_bound_of_an_sqnr_allows_for_rare_samples(count):
    generator = np.random.default_rng(0)

    def bound():
        noise = generator.chisquare(10, count) * np.where(generator.random(count) < 0.02, 100, 1)
        return Ratio.of_energies([(1e5, x) for x in noise]).least(0.05)

    gaps = 10 * np.log10(1e5 / 29.8 / np.array([bound() for _ in range(30)]))
    assert (gaps >= 0).mean() >= 0.9 and (count < 512 or np.median(gaps) < 3)
