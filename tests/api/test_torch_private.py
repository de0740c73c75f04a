import pytest
import torch

from packattn import torch_private


def test_a_private_name_that_has_gone_is_named():
    with pytest.raises(ImportError, match=r"relies on torch\._C\._gone, which torch 2\.") as error:
        torch_private.lookup("_C._gone")
    assert torch.__version__ in str(error.value)
