"""Exit functions, whenever they were registered."""

import pytest
from support import run_python


@pytest.mark.parametrize("before", ["", "epoch()", "kept = iter(loader()); next(kept)"])
def test_an_exit_function_from_before_the_import_can_use_torchshim(before):
    code = """
        import atexit, sys
        atexit.register(lambda: print(epoch(), ts.trace(torch.neg, torch.ones(1))(torch.ones(1))))
        import torch, torchshim as ts
        def loader():
            return ts.make_data_loader(list(range(10)), 2, workers=2)
        def epoch():
            return sum(int(batch.sum()) for batch in loader())
        exec(sys.argv[1])
    """
    result = run_python(code, before)
    assert (result.stdout, result.stderr) == ("45 tensor([-1.])\n", "")


def test_workers_that_an_exit_function_leaves_busy_are_stopped():
    code = """
        import atexit, torch, torchshim as ts
        class Slow:
            def __len__(self):
                return 1000
            def __getitem__(self, row):
                return sum((torch.ones(200, 200) @ torch.ones(200, 200)).sum() for _ in range(50))
        @atexit.register
        def start():
            global batches
            batches = iter(ts.make_data_loader(Slow(), 2, workers=2))
            print(len(next(batches)))
    """
    result = run_python(code)
    assert (result.stdout, result.stderr) == ("2\n", "")
