"""Float functions as branch-free formulas, for float32 and float64.

The back end may fuse any product with a sum that uses it. So a step that depends on how a product
rounds is written with `fma`, which is never split or fused again.
"""
