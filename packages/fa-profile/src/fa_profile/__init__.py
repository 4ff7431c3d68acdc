"""Readers for ptxas logs, Nsight Compute profiles and SASS. Needs neither torch nor CUDA."""

from fa_profile.inputs import InputError
from fa_profile.ptxas import PtxasLog, PtxasRecord, parse_ptxas_log, read_ptxas_log

__all__ = ["InputError", "PtxasLog", "PtxasRecord", "parse_ptxas_log", "read_ptxas_log"]
