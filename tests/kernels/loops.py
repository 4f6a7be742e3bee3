"""Finds the main loops of a kernel in its machine code, as nvdisasm prints it."""

import re
from collections import Counter, defaultdict

LABEL = re.compile(r"(\S+):$")
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)\s*(?P<operands>.*?)\s*;")
TARGET = re.compile(r"`\((\S+)\)")

Edges = dict[int, list[int]]


def split_kernels(listing: str) -> dict[str, str]:
    """Returns the listing of each kernel, by name."""
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def reachable(start: int, edges: Edges, within: set[int]) -> set[int]:
    found = {start}
    frontier = [start]
    while frontier:
        for neighbour in edges[frontier.pop()]:
            if neighbour in within and neighbour not in found:
                found.add(neighbour)
                frontier.append(neighbour)
    return found


class ControlFlow:
    """Which instruction of a kernel may follow which. Instructions are numbered in the order of the listing."""

    def __init__(self, listing: str) -> None:
        instructions: list[re.Match[str]] = []
        labels = {}
        for line in listing.splitlines():
            if label := LABEL.match(line):
                labels[label[1]] = len(instructions)
            elif instruction := INSTRUCTION.match(line):
                instructions.append(instruction)
        # These are the opcodes without their modifiers.
        self.opcodes = [instruction["opcode"].split(".")[0] for instruction in instructions]
        if {"BRX", "BRXU", "JMP", "JMX", "JMXU"} & set(self.opcodes):
            raise ValueError("the kernel has a jump whose target cannot be read from the listing")

        self.successors: Edges = defaultdict(list)
        self.predecessors: Edges = defaultdict(list)
        for index, instruction in enumerate(instructions):
            opcode = self.opcodes[index]
            operands = instruction["operands"]
            # A condition is either a guard, or an operand that comes before the target.
            is_conditional = bool(instruction["guard"]) or (opcode != "RET" and operands[:1] not in ["", "`"])
            following = [labels[target] for target in TARGET.findall(operands)] if opcode == "BRA" else []
            if is_conditional or opcode not in ["BRA", "EXIT", "RET"]:
                following.append(index + 1)
            for successor in following:
                self.successors[index].append(successor)
                self.predecessors[successor].append(index)

    def main_loops(self) -> list[Counter[str]]:
        """Counts the opcodes in each innermost loop that has both a tensor-core product and a barrier of the block.

        One turn of such a loop handles one tile. A loop around it goes over something else, such as heads, and a loop
        inside it goes over the parts of a tile.
        """
        loops = self.main_loops_within(set(range(len(self.opcodes))))
        return [Counter(self.opcodes[index] for index in loop) for loop in loops]

    def main_loops_within(self, region: set[int]) -> list[set[int]]:
        loops = []
        products = {index for index in region if self.opcodes[index] == "HMMA"}
        while products:
            # The outermost loop around an instruction is all that it can reach, and that can reach it again.
            product = min(products)
            loop = reachable(product, self.predecessors, reachable(product, self.successors, region))
            products -= loop
            if any(self.opcodes[index] == "BAR" for index in loop):
                # Without its entries a loop is broken, and only the loops inside it remain.
                entries = {index for index in loop if not loop.issuperset(self.predecessors[index])}
                loops += self.main_loops_within(loop - (entries or {min(loop)})) or [loop]
        return loops
