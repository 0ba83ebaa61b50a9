"""The old operators, written in TorchScript with today's operators.

They are tested against the old results in `tests/fixtures/old-torch/`. None may use `div`, `full`,
`gelu`, `linspace` or `logspace`, because libtorch gives those their older meaning throughout an old
archive. Each function that the model calls ends up in the user's `model.py`.
"""

SOURCE = """\
def old_stft(input: Tensor, n_fft: int, hop_length: Optional[int]=None,
    win_length: Optional[int]=None, window: Optional[Tensor]=None, normalized: bool=False,
    onesided: Optional[bool]=None, return_complex: Optional[bool]=None,
    align_to_window: Optional[bool]=None) -> Tensor:
  spectrum = torch.stft(input, n_fft, hop_length, win_length, window, normalized, onesided, True,
    align_to_window)
  return LIBRARY.as_requested(spectrum, input, window, return_complex)

def old_centered_stft(input: Tensor, n_fft: int, hop_length: Optional[int],
    win_length: Optional[int], window: Optional[Tensor], center: bool, pad_mode: str,
    normalized: bool=False, onesided: Optional[bool]=None, return_complex: Optional[bool]=None,
    align_to_window: Optional[bool]=None) -> Tensor:
  spectrum = torch.stft(input, n_fft, hop_length, win_length, window, center, pad_mode, normalized,
    onesided, True, align_to_window)
  return LIBRARY.as_requested(spectrum, input, window, return_complex)

def as_requested(spectrum: Tensor, input: Tensor, window: Optional[Tensor],
    return_complex: Optional[bool]) -> Tensor:
  if return_complex is not None:
    is_complex = return_complex
  else:
    is_complex = torch.is_complex(input) or (window is not None and torch.is_complex(window))
  return spectrum if is_complex else torch.view_as_real(spectrum)

def as_complex(input: Tensor) -> Tensor:
  if torch.is_complex(input):
    return input
  return torch.view_as_complex(torch.clone(input, memory_format=0))

def last_dims(count: int) -> List[int]:
  return [-3, -2, -1][3 - count:]

def old_fft(input: Tensor, signal_ndim: int, normalized: bool=False) -> Tensor:
  norm = "ortho" if normalized else "backward"
  dims = LIBRARY.last_dims(signal_ndim)
  return torch.view_as_real(torch.fft_fftn(LIBRARY.as_complex(input), None, dims, norm))

def old_ifft(input: Tensor, signal_ndim: int, normalized: bool=False) -> Tensor:
  norm = "ortho" if normalized else "backward"
  dims = LIBRARY.last_dims(signal_ndim)
  return torch.view_as_real(torch.fft_ifftn(LIBRARY.as_complex(input), None, dims, norm))

def old_rfft(input: Tensor, signal_ndim: int, normalized: bool=False,
    onesided: bool=True) -> Tensor:
  norm = "ortho" if normalized else "backward"
  dims = LIBRARY.last_dims(signal_ndim)
  if onesided:
    spectrum = torch.fft_rfftn(input, None, dims, norm)
  else:
    spectrum = torch.fft_fftn(input, None, dims, norm)
  return torch.contiguous(torch.view_as_real(spectrum))

def old_irfft(input: Tensor, signal_ndim: int, normalized: bool, onesided: bool,
    signal_sizes: List[int]) -> Tensor:
  norm = "ortho" if normalized else "backward"
  dims = LIBRARY.last_dims(signal_ndim)
  spectrum = LIBRARY.as_complex(input)
  sizes = torch.size(spectrum)[-signal_ndim:]
  if len(signal_sizes) > 0:
    sizes = signal_sizes
  elif onesided:
    sizes[-1] = 2 * sizes[-1] - 1
  return torch.contiguous(torch.fft_irfftn(spectrum, sizes, dims, norm))

def old_symeig(input: Tensor, eigenvectors: bool=False, upper: bool=True) -> Tuple[Tensor, Tensor]:
  values, vectors = torch.linalg_eigh(input, "U" if upper else "L")
  return values, vectors if eigenvectors else torch.new_empty(input, [0])

def old_eig(input: Tensor, eigenvectors: bool=False) -> Tuple[Tensor, Tensor]:
  values, vectors = torch.linalg_eig(input)
  if not torch.is_complex(input):
    vectors = torch.where(torch.imag(values) < 0, -torch.imag(vectors), torch.real(vectors))
    values = torch.view_as_real(values)
  return values, vectors if eigenvectors else torch.new_empty(input, [0])

def old_solve(input: Tensor, A: Tensor) -> Tuple[Tensor, Tensor]:
  LU, pivots = torch.linalg_lu_factor(A)
  return torch.linalg_lu_solve(LU, pivots, input), LU

def old_lstsq(input: Tensor, A: Tensor) -> Tuple[Tensor, Tensor]:
  B = torch.unsqueeze(input, 1) if torch.dim(input) == 1 else input
  rows, columns = torch.size(A, 0), torch.size(A, 1)
  if rows >= columns:
    QR, tau = torch.geqrf(A)
    rotated = torch.ormqr(QR, tau, B, True, True)
    solution = torch.linalg_solve_triangular(QR[:columns], rotated[:columns], upper=True)
    return torch.cat([solution, rotated[columns:]]), QR
  QR, tau = torch.geqrf(torch.t(A))
  solution = torch.linalg_solve_triangular(torch.t(QR[:rows]), B, upper=False)
  padded = torch.constant_pad_nd(solution, [0, 0, 0, columns - rows])
  return torch.ormqr(QR, tau, padded), torch.t(QR)

def old_matrix_rank(input: Tensor, tol_or_symmetric: Union[bool, float]=False,
    symmetric: bool=False) -> Tensor:
  if isinstance(tol_or_symmetric, bool):
    return torch.linalg_matrix_rank(input, hermitian=tol_or_symmetric)
  return torch.linalg_matrix_rank(input, atol=tol_or_symmetric, rtol=0., hermitian=symmetric)

def old_cholesky(input: Tensor, upper: bool=False) -> Tensor:
  return torch.linalg_cholesky(input, upper=upper)

def old_qr(input: Tensor, some: bool=True) -> Tuple[Tensor, Tensor]:
  Q, R = torch.linalg_qr(input, "reduced" if some else "complete")
  return Q, R
"""
