"""The product αAB + βC of real matrices. Start at `gemm`, which shows its five steps."""
