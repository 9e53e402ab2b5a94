"""Reference models, to train at once and to copy from."""

from meds_lightning.models.causal_classifier import CausalClassifier
from meds_lightning.models.causal_lm import CausalLM
from meds_lightning.models.classifier import MEDSClassifier
from meds_lightning.models.embeddings import Embeddings
from meds_lightning.models.lm_classifier import CausalLMClassifier
from meds_lightning.models.next_code import NextCodeModel
from meds_lightning.models.pretrained import PretrainedWeights
from meds_lightning.models.signal_classifier import SignalClassifier
from meds_lightning.models.time_to_event import TimeToEventHead, TimeToEventModel

__all__ = [
    "CausalClassifier",
    "CausalLM",
    "CausalLMClassifier",
    "Embeddings",
    "MEDSClassifier",
    "NextCodeModel",
    "PretrainedWeights",
    "SignalClassifier",
    "TimeToEventHead",
    "TimeToEventModel",
]
