"""The features of attention, each declared once. Nothing here imports torch.

Options, the operators' schemas, checks, traits, kernel params and the reference follow from them.
"""

from fa_kernels.features import descales, dropout, masks, scores  # noqa: F401 (they register)
from fa_kernels.features.feature import Feature

FEATURES = tuple(kind() for kind in sorted(Feature.__subclasses__(), key=lambda kind: kind.number))
OPTIONS = tuple(option for feature in FEATURES for option in feature.options)
TENSORS = {tensor.name: tensor for feature in FEATURES for tensor in feature.tensors}
# As the public functions spell them, with their defaults.
KEYWORDS = {option.keyword: option.default for option in OPTIONS} | dict.fromkeys(TENSORS)
_TRAINING = [feature for feature in FEATURES if feature.is_for_training]
FOR_TRAINING = {option.name for feature in _TRAINING for option in feature.options}
FOR_TRAINING |= {tensor.name for feature in _TRAINING for tensor in feature.tensors}
