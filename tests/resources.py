"""Small stand-ins for the downloadable resources, and a loopback server for them."""

import hashlib
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import rdata

from cytostate._domain import resources

PUBLISHED = dict(resources.RESOURCES)
OFFLINE_URL = "offline://"  # pooch rejects this protocol
HGNC = {
    "CXCL8": ["IL8"],
    "JCHAIN": ["IGJ"],
    "H2AZ1": ["H2AFZ"],
    "KMT2B": ["MLL2"],
    "KMT2D": ["MLL2"],
    "TP53": [],
    "INS": [],
    "HBA1": [],
    "HBA2": ["TP53"],
    **{f"GENE{i}": [] for i in range(40)},
}
HUMAN_IDS = {symbol: f"ENSG{i:011d}" for i, symbol in enumerate(HGNC)}
ORTHOLOGS = [
    ("Trp53", "TP53"),
    ("Ins1", "INS"),
    ("Ins2", "INS"),
    ("Hba-a1", "HBA1"),
    ("Hba-a1", "HBA2"),
    ("Lyz2", None),
]


def write_resource_files(directory):
    rows = [(name, symbol) for symbol, aliases in HGNC.items() for name in (symbol, *aliases)]
    hgnc = pd.DataFrame(rows, columns=pd.Index(["Symbol", "Approved.Symbol"], dtype=object), dtype=object)
    rdata.write_rda(directory / "hgnc.table.rda", {"hgnc.table": hgnc})
    human = pd.DataFrame({"Gene stable ID": HUMAN_IDS.values(), "Gene name": HUMAN_IDS.keys()})
    human.to_csv(directory / "human_to_mouse.csv", index=False)
    mouse = pd.DataFrame(
        [*ORTHOLOGS, *((f"Gene{i}", f"GENE{i}") for i in range(40))], columns=["Gene name", "Human gene name"]
    )
    mouse["Gene stable ID"] = [f"ENSMUSG{code:011d}" for code in pd.factorize(mouse["Gene name"])[0]]
    mouse.to_csv(directory / "mouse_to_human.csv", index=False)
    (directory / "h.all.v7.5.1.symbols.gmt").write_text("HALLMARK_NK\turl\tNKG7\tGNLY\tGZMB\tGZMA\tPRF1\tCST7\n")
    (directory / "c2.cp.v7.5.1.symbols.gmt").write_text("KEGG_A\turl\tTP53\nREACTOME_B\turl\tINS\tTP53\n")


def install_test_resources(directory, monkeypatch, base_url=OFFLINE_URL):
    """Write the test files to `directory`, register their checksums, and make that directory the cache."""
    write_resource_files(directory)
    for name in PUBLISHED:
        content = (directory / name).read_bytes() if (directory / name).exists() else b""
        monkeypatch.setitem(
            resources.RESOURCES, name, resources.Resource(base_url, hashlib.sha256(content).hexdigest())
        )
    monkeypatch.setenv("CYTOSTATE_DATA_DIR", str(directory))


def install_public_resources(directory, monkeypatch):
    for name, resource in PUBLISHED.items():
        monkeypatch.setitem(resources.RESOURCES, name, resources.Resource(OFFLINE_URL, resource.sha256))
    monkeypatch.setenv("CYTOSTATE_DATA_DIR", str(directory))


class RecordingHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.server.truncate_responses:
            self.send_response(200)
            self.send_header("Content-Length", "100000")
            self.end_headers()
            self.wfile.write(b"partial")
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_resources(directory, monkeypatch):
    """Point every resource at a loopback server of `directory / "remote"`, with the cache in `directory / "cache"`."""
    (remote := directory / "remote").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(RecordingHandler, directory=remote)) as server:
        server.requested_paths, server.truncate_responses = [], False
        server.remote_directory, server.cache_directory = remote, directory / "cache"
        server.url = f"http://127.0.0.1:{server.server_port}"
        install_test_resources(remote, monkeypatch, server.url)
        monkeypatch.setenv("CYTOSTATE_DATA_DIR", str(server.cache_directory))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
