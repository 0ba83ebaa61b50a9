"""Models that call autograd themselves."""

import pytest
import torch
from exported import DYNAMIC, assert_alike, saved_and_loaded
from support import scripted
from torch import nn

import torchshim as ts


def molecules(*counts):
    torch.manual_seed(0)
    starts = [(atoms, torch.randint(atoms, (edges,))) for atoms, edges in counts]
    return [(torch.randn(n, 3), torch.stack([each, (each + 1) % n])) for n, each in starts]


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(1, 4), nn.SiLU())

    def energy(self, positions, edges):
        distances = (positions[edges[0]] - positions[edges[1]]).norm(2, 1, keepdim=True)
        atoms = torch.zeros(positions.size(0), 4).index_add_(0, edges[0], self.filter(distances))
        return atoms.tanh().sum()


class Virial(Potential):
    def forward(self, positions, edges):
        strain, unused = torch.zeros(3, 3).requires_grad_(), torch.ones(1).requires_grad_()
        energy = self.energy(positions.requires_grad_() + positions @ strain, edges)
        inputs = [positions, strain, unused]
        return energy, torch.autograd.grad([energy], inputs, create_graph=True, allow_unused=True)


class Backward(Potential):
    def forward(self, positions, edges):
        positions = positions.detach().requires_grad_()
        scaled = positions.sin() if positions.sum() > 0 else positions * positions
        self.energy(scaled, edges).backward()
        return -positions.grad


def test_forces_and_virials_for_any_number_of_atoms_and_edges():
    model, calls = Virial(), molecules((6, 10), (4, 7), (9, 1))
    program, notes = saved_and_loaded(model, calls[0], [{0: DYNAMIC}, {1: DYNAMIC}])
    transposed = calls[0][0].t().contiguous().t(), calls[0][1]
    assert_alike(program.module(), model, [*calls, transposed])
    assert "backward pass" in notes


def test_backward_passes_through_both_sides_of_a_branch():
    model, [(positions, edges)] = Backward(), molecules((6, 10))
    program, _ = saved_and_loaded(model, (positions, edges))
    assert_alike(program.module(), model, [(positions, edges), (-positions, edges)])
    assert not any("backward" in str(node.target) for node in program.graph.nodes)


class BySpecies(nn.Module):
    def forward(self, x, species):
        x = x.requires_grad_()
        energies = torch.zeros(x.size(0))
        for kind in range(2):
            chosen = (species == kind).nonzero().flatten()
            if chosen.size(0) > 0:
                energies.index_add_(0, chosen, x.index_select(0, chosen).pow(kind + 2).sum(1))
        return torch.autograd.grad([energies.sin().sum()], [x])


def test_a_branch_adds_to_the_energy_in_place():
    x = torch.randn(3, 3)
    calls = [(x, torch.tensor(species)) for species in ([0, 1, 0], [1, 1, 1], [0, 0, 0])]
    assert_alike(saved_and_loaded(BySpecies(), calls[0])[0].module(), BySpecies(), calls)


class DetachesInABranch(nn.Module):
    def forward(self, x):
        x = x.requires_grad_()
        y = x * x if x.sum() > 0 else x * x.detach()
        return torch.autograd.grad([y.sum()], [x])


def test_a_branch_whose_graph_would_have_another_gradient_is_refused():
    with pytest.raises(ts.TorchError, match="differentiates a branch .* detach"):
        scripted(DetachesInABranch()).export(torch.ones(3))
