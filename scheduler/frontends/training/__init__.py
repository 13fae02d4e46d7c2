"""What is behind `TrainStep`: plans that work in a model's and an optimizer's own tensors."""

from scheduler.frontends.training.recipe import checked_recipe
from scheduler.frontends.training.trainer import Trainer
