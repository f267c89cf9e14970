import shutil

import pytest

import autotune

MARKUP = "</script><img src=x onerror=window.ran=1><b>"


@pytest.fixture(scope="package")
def storage(tmp_path_factory):
    """One journal with a study of each kind. Functions stand in for the hardware."""
    path = tmp_path_factory.mktemp("reports") / "all.journal"
    job = {"model": "gpt-4b", "gpus": 8, "gpu": "a100-40gb", "storage": path}

    def slower_cluster(config):
        estimate = autotune.estimate(**config | {"memory_limit": 30})
        if not estimate["fits"]:
            raise MemoryError(MARKUP)
        return 1.2 * estimate["step_seconds"]

    def speed(settings):
        return settings["size"] * (2 if settings[MARKUP] == MARKUP else 1)

    autotune.search(**job, global_batch=[8, 128], accumulation=1, study="predicted")
    autotune.search(
        **job, framework="megatron", measure=slower_cluster, trials=12, study="measured"
    )
    autotune.inference(model="llama-2-7b", gpus=4, gpu="a100-40gb", storage=path, study="inference")
    clusters = {"gpu": ["a100-40gb", "h100"], "gpus": [8, 16], "train_tokens": "10B", "pp": 1}
    autotune.search(**job | clusters, tp=1, study="clusters")
    space = {"size": [1, 2, 4], MARKUP: [MARKUP, "=SUM(A1)"]}
    autotune.tune(speed, space=space, direction="maximize", storage=path, study="tune")
    autotune.threads(
        command=[shutil.which("true"), "{threads}"],
        threads=[1, 2],
        trials=12,
        storage=path,
        study="threads",
    )
    return path


@pytest.fixture(scope="package")
def browser(require):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=quiet)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    opened = browser.new_page(viewport={"width": 1400, "height": 1000})
    opened.set_default_timeout(120_000)  # without a GPU, Chromium compiles shaders slowly
    yield opened
    opened.close()
