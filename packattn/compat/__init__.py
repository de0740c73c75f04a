"""flash-attn's and torch's variable-length functions, with their signatures, on packattn."""

from packattn.compat.flash import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from packattn.compat.padding import pad_input, unpad_input
from packattn.compat.varlen import AuxRequest, varlen_attn

__all__ = [
    "AuxRequest",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "pad_input",
    "unpad_input",
    "varlen_attn",
]
