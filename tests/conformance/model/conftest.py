import pytest

from tests.support import model_clients
from tests.support.provider_servers import API_SERVERS

open_client = model_clients.open_client


@pytest.fixture(params=API_SERVERS, ids=lambda server_class: server_class.__name__)
def model(request):
    with request.param() as server:
        yield server


@pytest.fixture
def url(model):
    return model.url + model.endpoint


@pytest.fixture
def client(open_client, url):
    return open_client("scripted", url)
