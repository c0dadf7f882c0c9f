"""Kinds of instruction, by mnemonic, as far as scheduling tells them apart."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ENDS_PATH = _names("BRA BRX BRXU JMP JMX JMXU RET EXIT KILL RTT")
"""Without a condition, the next instruction does not follow these."""
FLOW = ENDS_PATH | _names("CALL BPT BREAK BSSY BSYNC WARPSYNC YIELD NANOTRAP LEPC ENDCOLLECTIVE")

SIMPLE = _names(
    "FADD FFMA FMUL FMNMX FSEL FSET FSETP IABS IADD3 IMAD IMNMX ISETP LEA LOP3 MOV PRMT SEL SHF "
    "VIADD VIMNMX"
)
"""The arithmetic whose 32-bit results reach each other fastest."""

ACCESSES = _names("LD LDC LDCU LDG LDL LDS LDSM ST STG STL STS STSM LDGSTS S2R S2UR SHFL")
CONVERSIONS = _names("MUFU F2F F2I I2F FRND POPC FLO BREV FCHK")
DOUBLES = _names("DADD DMUL DFMA DSETP")
INDEPENDENT = ACCESSES | CONVERSIONS | DOUBLES | {"R2UR"}
"""Of the instructions that take barriers, those that depend on others only through registers."""

COMMITS = _names("LDGDEPBAR UTMACMDFLUSH")
"""These close a group of asynchronous copies on barrier 0, which `DEPBAR.LE SB0` counts."""

TEXTURES = _names("TEX TLD TLD4 TXD TXQ TMML")
"""How many registers these write depends on a mask operand."""

UNTIMED = ACCESSES | CONVERSIONS | TEXTURES | _names("ATOM ATOMG ATOMS RED REDG")
"""On every target, no stall is enough for these."""

_QUEUES = {
    **dict.fromkeys(_names("LDS LDSM MOVM ATOMS SHFL"), "shared"),
    **dict.fromkeys(CONVERSIONS, "conversions"),
    **dict.fromkeys(DOUBLES, "doubles"),
    **dict.fromkeys(TEXTURES, "textures"),
}


def queue(mnemonic: str) -> str:
    """ptxas takes results in one queue to arrive in order."""
    return _QUEUES.get(mnemonic, mnemonic)
