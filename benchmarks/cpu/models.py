"""ResNets as their users have them, and each contender's training step and inference."""

import copy
import re
import sys
import tempfile
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import pykernels as pk
import scheduler
from benchmarks.cpu import resident, runtimes
from tests.support import networks

THREADS = 2
RATE = 1e-3


def network(name, small):
    torch.manual_seed(0)
    if small:
        return networks.resnet()
    from transformers import ResNetConfig, ResNetForImageClassification

    if name == "ResNet-50":
        net = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    else:
        shape = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        net = ResNetForImageClassification(ResNetConfig(**shape, num_labels=1000))
    return networks.Function(lambda m, x: m.net(x).logits, net=net)


def images(count, small):
    side = 20 if small else 224
    return networks.batch((count, 3, side, side), torch.float32)


def sgd(module):
    return torch.optim.SGD(module.parameters(), RATE)


def training_program(net, inputs):
    model = networks.classifier(net).train()
    return scheduler.from_torch(model, inputs, optimizer=sgd(model))


def runner(program, inputs, **options):
    plan, given = scheduler.compile(program, **options), networks.as_numpy(inputs)
    return lambda: scheduler.run(plan, given)["output"]


def pytorch_step(net, inputs, has_checkpoints=False):
    model = networks.classifier(copy.deepcopy(net)).train().to(memory_format=torch.channels_last)
    for block in model.modules() if has_checkpoints else ():
        if re.fullmatch("Bottleneck|ResNet(BottleNeck|Basic)Layer", type(block).__name__):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    optimizer, x = sgd(model), inputs["x"].contiguous(memory_format=torch.channels_last)

    def step():
        optimizer.zero_grad()
        loss = model(x, inputs["labels"])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def inference_peers(net, x):
    peers = {"ONNX Runtime": runtimes.onnx_runtime}
    peers |= {"OpenVINO": runtimes.openvino} if runtimes.has_openvino() else {}
    with tempfile.TemporaryDirectory() as folder:
        path = runtimes.exported(net, {"x": x}, f"{folder}/net.onnx")
        return {name: peer(path, {"x": x}) for name, peer in peers.items()}


def _load_llvm():
    """A process pays for it once, whatever the plan."""
    p = scheduler.Program()
    x = p.input("x", 2**22, "float32")
    p.output("y", p.exp(x) * x + 1)
    scheduler.compile(p)


def _print_growth(budget, saved_dtype, size):
    """The most that this process grows by from the built program on, and the plan's total."""
    pk.set_num_threads(THREADS)
    inputs = images(8, size == "small")
    program = training_program(network("ResNet-50", size == "small"), inputs)
    _load_llvm()
    growth = resident.watch()
    plan = scheduler.compile(program, memory_budget=budget or None, saved_dtype=saved_dtype or None)
    for _ in range(3):
        scheduler.run(plan, networks.as_numpy(inputs))
    print(growth(), plan.memory.total)


if __name__ == "__main__":
    _print_growth(*sys.argv[1:])
