"""A small server on loopback that speaks as vLLM or SGLang does. `test_real_servers.py` compares it with vLLM."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

from nemo_kd.data.tokenizer import has_tokenizer, load_tokenizer


class Refused(Exception):
    def __init__(self, message, status=400):
        self.body, self.status = {"error": {"message": message, "code": status}}, status


class StandIn:
    """`fault(path, body)` may return a status, or `drop`, `cut`, `half` or `redirect`, in the place of an answer."""

    def __init__(self, folder=None, *, kind="vllm", positions=256, most_k=20, tokens=None, key=None, chat=None):
        self.kind, self.positions, self.most_k, self.key, self.chat = kind, positions, most_k, key, chat
        self.fault, self.seconds, self.retry_after, self.elsewhere = lambda *_: None, 0, "0.01", None
        self.names, self.requests, self.headers, self._lock = ["tiny"], [], [], threading.Lock()
        if folder:
            self.serve(folder, tokens)

    def serve(self, folder, tokens=None):
        """The logits end at `tokens`, or else where the tokenizer does."""
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
        self.tokens = tokens or (len(self.tokenizer) if self.tokenizer else self.model.config.vocab_size)

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner, self.url = self, f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.fault = lambda *_: "drop"  # for the connections that are still open
        self._server.shutdown()
        self._server.server_close()

    @property
    def prompts(self):
        """All whose log-probabilities were asked for."""
        bodies = (body for _, body in self.requests if body and {"prompt_logprobs", "return_logprob"} & set(body))
        return [tuple(prompt) for body in bodies for prompt in body.get("prompt") or body["input_ids"]]

    def answer(self, path, body):
        if path == "/v1/models":
            card = {"owned_by": self.kind} | ({} if self.kind == "bare" else {"max_model_len": self.positions})
            return {"object": "list", "data": [{"id": name, "object": "model"} | card for name in self.names]}
        if path == "/v1/chat/completions" and self.chat:
            return self.chat(body)
        if path == "/v1/completions" and body["model"] not in self.names:
            raise Refused(f"The model `{body['model']}` does not exist.", 404)
        if path == "/detokenize" and self.kind != "bare" and self.tokenizer:
            return {"text" if self.kind == "sglang" else "prompt": self.tokenizer.decode(body["tokens"])}
        if path == "/generate" and self.kind == "sglang":
            return self._as_sglang(body)
        if path == "/v1/completions":
            return {"choices": self._as_vllm(body)}
        raise Refused("Not Found", 404)

    def _as_vllm(self, body):
        if "prompt_logprobs" not in body:
            ids, reason = self._greedy(body["prompt"], body["max_tokens"], body["stop_token_ids"])
            text = self.tokenizer.decode(ids[:-1] if reason == "stop" else ids) if self.tokenizer else ""
            return [
                {"index": 0, "text": text, "finish_reason": reason}
                | ({} if self.kind == "bare" else {"token_ids": ids})
            ]
        if body["prompt_logprobs"] > self.most_k:
            raise Refused(f"Requested prompt logprobs of {body['prompt_logprobs']}, which is greater than max allowed")
        choices = [{"index": index, "text": "", "prompt_logprobs": [None]} for index in range(len(body["prompt"]))]
        for choice, prompt in zip(choices, body["prompt"], strict=True):
            for own, top in self._entries(prompt, body["prompt_logprobs"]):
                entries = {str(token): {"logprob": value, "decoded_token": text} for value, token, text in [own, *top]}
                choice["prompt_logprobs"].append(entries)
        return [choice | {"prompt_logprobs": None} for choice in choices] if self.kind == "llamacpp" else choices

    def _as_sglang(self, body):
        if not body.get("return_logprob"):
            settings = body["sampling_params"]
            ids, reason = self._greedy(body["input_ids"], settings["max_new_tokens"], settings["stop_token_ids"])
            return {"output_ids": ids, "meta_info": {"finish_reason": {"type": reason}}}

        def meta_info(prompt):
            own, top = zip(*self._entries(prompt, body["top_logprobs_num"]), strict=True)
            own = [(value, token % (self.tokens - 1), text) for value, token, text in own]  # the last id becomes 0
            return {"input_token_logprobs": [(None, prompt[0], None), *own], "input_top_logprobs": [None, *top]}

        return [{"meta_info": meta_info(prompt)} for prompt in body["input_ids"]]

    def _log_probs(self, prompt):
        if len(prompt) >= self.positions:
            raise Refused(f"This model's maximum context length is {self.positions} tokens.")
        if max(prompt) >= self.tokens:
            raise Refused(f"Token id {max(prompt)} is out of vocabulary")
        with self._lock, torch.no_grad():
            return self.model(torch.tensor([prompt])).logits[0, :, : self.tokens].log_softmax(-1)

    def _entries(self, prompt, k):
        """For each token but the first, its own entry and the top ones."""
        for row, token in zip(self._log_probs(prompt), prompt[1:], strict=False):
            ids = [token, *row.topk(k).indices.tolist()]
            texts = (
                self.tokenizer.backend_tokenizer.decode_batch([[each] for each in ids], False)
                if self.tokenizer
                else [None] * len(ids)
            )
            own, *top = zip(row[ids].tolist(), ids, texts, strict=True)
            yield own, top

    def _greedy(self, prompt, limit, stops):
        ids = []
        while len(ids) < limit and not set(ids) & set(stops):
            ids.append(int(self._log_probs(prompt + ids)[-1].argmax()))
        return ids, "stop" if ids[-1] in stops else "length"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        owner, started, size = self.server.owner, time.monotonic(), int(self.headers.get("Content-Length", 0))
        body, status, headers = json.loads(self.rfile.read(size)) if size else None, 200, {}
        owner.headers.append(str(self.headers))
        fault, given = owner.fault(self.path, body), self.headers.get("Authorization")
        try:
            if fault == "redirect":
                fault, headers = 307, {"Location": f"{owner.elsewhere}/completions"}
            if isinstance(fault, int):
                headers |= {"Retry-After": owner.retry_after} if fault == 429 else {}
                raise Refused(f"Not now, {given}", fault)
            if owner.key and given != f"Bearer {owner.key}":
                raise Refused(f"Incorrect API key provided: {given}", 401)
            owner.requests += [] if fault else [(self.path, body)]
            reply = {} if fault == "drop" else owner.answer(self.path, body)
        except Refused as refused:
            reply, status = refused.body, refused.status
        time.sleep(max(started + owner.seconds - time.monotonic(), 0))
        self._send(status, headers, json.dumps(reply).encode(), fault)

    do_POST = do_GET

    def _send(self, status, headers, data, fault):
        """A reply that is `cut` is shorter than it says, and `half` of one passes for whole."""
        self.close_connection = fault in ("drop", "cut")
        sent = data[: len(data) // 2] if fault in ("cut", "half") else data
        if fault != "drop":
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(sent if fault == "half" else data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(sent)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # ranks are ended with their connections open
            super().handle()

    def log_message(self, *_):
        pass
