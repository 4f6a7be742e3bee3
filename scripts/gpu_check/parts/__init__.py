"""The parts of gpu-check. To add one, write a file here with a function that takes a `Check`, and list it below."""

from functools import partial

from ..check import Part
from . import attention, doctor, families, nccl, offload, parity, profile, repeat, sampling, sanitizer, speed, stages

# The most valuable results come first. A budget is there to end a hang, so it is well above what the part should take,
# and the budgets add up to more than the time limit.
PARTS = {
    "doctor": Part(doctor.run, 75),
    "speed": Part(partial(speed.run, quantized=False), 100, runs_alone=True, uses_model=True, uses_peer=True),
    "sampling": Part(partial(sampling.run, quantized=False), 110, runs_alone=True, uses_model=True, uses_peer=True),
    "profile": Part(partial(profile.run, quantized=False), 60, runs_alone=True, uses_model=True),
    "attention": Part(attention.run, 50, runs_alone=True),
    "parity": Part(parity.run, 180),
    "families": Part(families.run, 70, runs_alone=True),
    "stages": Part(stages.run, 60),
    "speed-4bit": Part(partial(speed.run, quantized=True), 130, runs_alone=True, uses_model=True, uses_peer=True),
    "sampling-4bit": Part(partial(sampling.run, quantized=True), 140, runs_alone=True, uses_model=True, uses_peer=True),
    "offload": Part(offload.run, 80, runs_alone=True, uses_model=True),
    "repeat": Part(repeat.run, 90, runs_alone=True),
    "nccl": Part(nccl.run, 50),
    "sanitizer": Part(sanitizer.run, 100),
    "profile-4bit": Part(partial(profile.run, quantized=True), 90, runs_alone=True, uses_model=True),
}
