"""Learns the assembler's tables from ptxas and nvdisasm, and checks them on unseen kernels."""
