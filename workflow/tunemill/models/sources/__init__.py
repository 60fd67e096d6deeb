"""Where models come from: one file per source, registered here."""

from tunemill.models.sources.base import Source, Suite
from tunemill.models.sources.fuser_log import FuserLog
from tunemill.models.sources.huggingface import HuggingFace
from tunemill.models.sources.pickled import Pickled
from tunemill.models.sources.saved_program import SavedProgram
from tunemill.models.sources.timm import Timm
from tunemill.models.sources.torchbench import TorchBench
from tunemill.models.sources.torchvision import Torchvision
from tunemill.models.sources.user_module import UserModule

SOURCES: dict[str, Source] = {
    source.prefix: source
    for source in (
        Torchvision(),
        Timm(),
        HuggingFace(),
        TorchBench(),
        UserModule(),
        SavedProgram(),
        FuserLog(),
        Pickled(),
    )
}
SUITES = {prefix: source for prefix, source in SOURCES.items() if isinstance(source, Suite)}
