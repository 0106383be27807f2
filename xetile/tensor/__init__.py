"""Operations on tensors of any rank."""

from xetile.tensor.boxes import load_box, store_box

__all__ = ["load_box", "store_box"]
