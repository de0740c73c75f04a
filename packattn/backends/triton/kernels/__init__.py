"""The Triton kernels. Everything here runs on the device.

As in FlashAttention, M counts query rows and N counts keys, and ranges are half-open. GQA is
packed: a query row is one head of one token, and the heads of a KV head lie in consecutive rows.
"""
