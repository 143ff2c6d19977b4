"""Cases that end in every bad way, for check_command.py to give to the command."""

import cases
import cuda_core
import device
import pytest
import row_makers


def multiply():
    cases.assert_matches_oracle(row_makers.einsum("ik,kj->ij", (3, 4), (4, 5)), "float16")


def test_first():
    multiply()


def test_a_wrong_result():
    row = row_makers.einsum("ik,kj->ij", (4, 4), (4, 4))
    transposed = row_makers.einsum("ik,kj->ji", (4, 4), (4, 4))
    cases.assert_matches_oracle(
        row_makers.Row(row.shapes, transposed.oracle, row.op, row.operands), "float16"
    )


def test_a_read_out_of_bounds():
    short = device.Array("float16", (15, 16))
    short.shape = (16, 16)
    device.run("Einsum", {"a": short, "b": short, "equation": "ik,jk->ij"})


def test_a_kernel_that_takes_hours():
    large = device.Array("float16", (8192, 8192), poisoned=False)
    device.run("Einsum", {"a": large, "b": large, "equation": "ik,jk->ij"})


def test_a_sticky_error():
    """The emulator has none of its own. On a card, one fails every later call of the process."""

    def synchronize():
        raise RuntimeError("an illegal memory access was encountered")

    cuda_core.synchronize = synchronize
    multiply()


def test_last():
    multiply()


@pytest.mark.skip(reason="to be recorded as such")
def test_skipped():
    multiply()
