from tests.conformance.adapter.conformance import Conformance
from tests.support.stages import WebStage


class TestWeb(Conformance):
    Stage = WebStage
