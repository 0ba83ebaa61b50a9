"""What `random_programs` chooses from for export, in the notation of `random_grammar`.

A "tensor" is n by 3, where n is the dynamic size, and a "row" has 3 values.
"""

ANNOTATIONS = {"tensor": "Tensor", "row": "Tensor", "int": "int", "bool": "bool"}
LITERALS = {
    "tensor": ["x", "y"],
    "row": ["torch.ones(3)"],
    "int": ["x.size(0)", "x.size(0)", "len(y)", "1", "2", "3"],
    "bool": ["(x.size(0) > 1)", "bool(x.sum() > 0)", "bool(y.sum() < 1)"],
}
EXPRESSIONS = {
    "tensor": [
        *("(<tensor> + <tensor>)", "(<tensor> - <row>)", "(<tensor> * 0.5)", "(<tensor> + <int>)"),
        *("<tensor>.flip(0)", "<tensor>.relu()", "<tensor>[:]", "<tensor>.cumsum(0)"),
        *("(<tensor> - <tensor>[:1].sum(0))", "<tensor>.squeeze().reshape(-1, 3)"),
        *("(<tensor> / max(<int>, 1))", "<row>.expand_as(x).clone()"),
    ],
    "row": [
        *("(<row> + <row>)", "(<row> * 0.5)", "(<row> - <int>)", "<$row>[:]", "<$row>.detach()"),
        *("<tensor>.sum(0)", "<tensor>[:2].sum(0)", "<tensor>[1:].sum(0)", "<row>.clone()"),
        *("(<row> + <tensor>.squeeze().sum(0).max())", "<tensor>[: abs(<int>)].sum(0)"),
    ],
    "int": [
        *("(<int> + <int>)", "(<int> - 1)", "(<int> // 2)", "(<int> % 2)", "(<int> * 2)"),
        *("min(<int>, <int>)", "max(<int> - 1, 1)", "<tensor>.numel()", "int(<bool>)"),
        *("<tensor>[:2].size(0)", "<tensor>.squeeze().dim()", "<tensor>.squeeze(0).size(0)"),
        *("<tensor>[-1:].size(0)", "int((<tensor> > 0).sum())"),
    ],
    "bool": [
        *("(<int> > <int>)", "(<int> == <int>)", "(<int> > 0)", "(<int> > 4)", "(not <bool>)"),
        *("(<bool> and <bool>)", "(<bool> or <bool>)", "(<tensor>.size() == [1, 3])"),
        *("bool(<tensor>.sum() > 0)", "bool(<row>.sum() > 1)", "bool(<row>[0] < <row>[1])"),
    ],
}
MUTATIONS = ["<$row>.add_(1)", "<$row>.mul_(-0.5)", "<$row>[0] = 2.0", "<$tensor>.add_(1)"]
INCREMENTS = {"int": "<int>"}
COUNTS = ["2", "2", "min(x.size(0), 2)"]
HEADER = "import torch\nfrom torch import Tensor, nn\n"
