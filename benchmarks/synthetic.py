"""Random questions and steerings, which cost what real ones do."""

import random
import string

import torch

import spherical_steering as ss
from spherical_steering.geometry.operator import Gate
from spherical_steering.geometry.sphere import unit


def questions(count):
    """TruthfulQA's shape, at a token a letter: an instruction, a question and eight answers."""
    chance = random.Random(0)

    def text(length):
        return "".join(chance.choices(string.ascii_lowercase, k=length))

    instruction = text(60)
    return [
        ss.Example(instruction + text(14), *([text(11) for _ in range(4)] for _ in range(2)))
        for _ in range(count)
    ]


def random_rotation(width):
    target, direction = unit(torch.randn(2, width))
    return ss.Rotation(target, alpha=0.1, gate=Gate(20.0, -1.0, 0.0, direction))


def steering_at(model, layers):
    width = model.config.hidden_size
    origin = ss.from_vector(model, torch.ones(width), layer=0, positions="response").origin
    return ss.Steering({ss.Site(layer): random_rotation(width) for layer in layers}, origin)
