"""From a data set to a loss: choosing packs, batching them, and weighting their targets."""

from packattn.packing.packer import pack
from packattn.packing.packs import Packs

__all__ = ["Packs", "pack"]
