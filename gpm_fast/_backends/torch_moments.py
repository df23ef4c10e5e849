"""The sums that bases are made from, in PyTorch. In fp64, which no autocast or TF32 can lower."""

import torch

from gpm_fast._backends.interface import Moments

_ELEMENTS_AT_ONCE = 1 << 21  # bounds the fp64 copy of a batch
_GRAM_BAND = 512


def add_moments_in_fp64(job: Moments) -> None:
    step = max(128, _ELEMENTS_AT_ONCE // job.rows.shape[1])
    for first in range(0, len(job.rows), step):
        part = slice(first, first + step)
        factors = job.factors[part, None]
        x = job.rows[part].to(torch.float64, copy=True).mul_(factors).masked_fill_(factors == 0, 0)
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        job.energies[part] = lengths[:, 0].square()
        if job.normalize:
            x /= torch.where(lengths > 0, lengths, 1)
        if job.probe is not None and job.coefficients is not None:
            coefficients = torch.mm(x, job.probe, out=job.coefficients[part])
            if job.sums is not None:
                job.sums.addmm_(x.T, coefficients * job.gain)
        elif job.sums is not None:
            for end in range(_GRAM_BAND, x.shape[1] + _GRAM_BAND, _GRAM_BAND):
                band = slice(end - _GRAM_BAND, end)
                job.sums[band, :end].addmm_((x[:, band] * job.gain).T, x[:, :end])
