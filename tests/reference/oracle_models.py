"""The reference's models again, in Python PyTorch, with other operators wherever there is a choice."""

import numpy as np
import torch
import torch.nn.functional as F


def splitmix(x):
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(seed, path, count):
    """The stream that `path` forks from the seed."""

    def bits(key, positions):
        return splitmix(key + (np.array(positions, dtype=np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))

    key = splitmix(np.array([seed], dtype=np.uint64))
    for number in path:
        key = splitmix(bits(key, [number]))
    return torch.from_numpy((bits(key, range(count)) >> np.uint64(11)) / 2.0**53)


def through_float8(x, dtype):
    scale = torch.finfo(dtype).max / x.abs().max()
    return (x * scale).to(dtype).double() / scale


class Float8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = through_float8(x, torch.float8_e4m3fn), through_float8(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad = through_float8(grad, torch.float8_e5m2)
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


class Oracle:
    """One forward pass over these rows of a step's batch. `seen` maps watched modules to their input and output."""

    def __init__(self, scenario, weights, buffers, step, rows):
        self.scenario, self.options, self.weights, self.buffers = scenario, scenario["model"], weights, buffers
        self.step, self.rows, self.seen = step, rows, {}
        self.head_dim = self.options.get("head_dim", self.options["dim"] // self.options["heads"])

    def summed_loss(self, batch):
        return getattr(self, self.options["family"])(**batch)

    def watch(self, name, function, x):
        x = x.clone()
        y = function(x)
        for tensor in (x, y):
            if tensor.requires_grad:
                tensor.retain_grad()
        self.seen[name] = x, y
        return y

    def linear(self, name, x):
        weight = self.weights[f"{name}.weight"]
        weight = weight.T if self.options["family"] == "gpt2" else weight
        y = Float8Product.apply(x, weight) if self.options.get("float8") else F.linear(x, weight)
        if f"{name}.lora_a.weight" in self.weights:
            change = self.weights[f"{name}.lora_b.weight"] @ self.weights[f"{name}.lora_a.weight"]
            y = y + F.linear(x, change * self.options["lora"]["alpha"] / self.options["lora"]["rank"])
        return y + self.weights.get(f"{name}.bias", 0)

    def rms_norm(self, name, x, eps=1e-5):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], eps)

    def layer_norm(self, name, x, eps=1e-5):
        normed = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + eps).sqrt()
        return normed * self.weights.get(f"{name}.weight", 1) + self.weights.get(f"{name}.bias", 0)

    def drop(self, site, x):
        if not (p := self.options.get("dropout")):
            return x
        whole = torch.Size((self.scenario["data"]["batch"], *x.shape[1:]))
        draws = uniform(self.scenario["seed"], [*b"dropout", self.step, *site.encode()], whole.numel())
        return torch.where(draws.view(whole)[self.rows] >= p, x / (1 - p), 0)

    def heads(self, x):
        return x.view(*x.shape[:2], -1, self.head_dim)

    def attend(self, name, q, k, v, causal):
        """Each is [rows, sequence, heads, head_dim]."""
        owner = torch.arange(q.shape[2]) // (q.shape[2] // k.shape[2])
        scores = torch.einsum("bihd,bjhd->bhij", q, k[:, :, owner]) / self.head_dim**0.5
        if causal:
            scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
        weights = self.drop(f"{name}.weights", scores.softmax(-1))
        return torch.einsum("bhij,bjhd->bihd", weights, v[:, :, owner]).flatten(2)

    def rotate(self, x):
        frequencies = self.buffers["rotary.inv_freq"]
        torch.testing.assert_close(frequencies, 10000 ** -(torch.arange(0, self.head_dim, 2) / self.head_dim))
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(
            1j * torch.arange(x.shape[1]).view(-1, 1, 1) * frequencies.double()
        )
        return torch.cat([turned.real, turned.imag], -1)

    def cross_entropy(self, x, weight, labels):
        surprise = -F.linear(x, weight).log_softmax(-1)[labels >= 0]
        smoothing = self.scenario["train"].get("label_smoothing", 0)
        return (1 - smoothing) * surprise.gather(1, labels[labels >= 0][:, None]).sum() + smoothing * surprise.mean(
            1
        ).sum()

    def llama_layer(self, name, x, causal):
        def attention(x):
            q, k, v = (self.heads(self.linear(f"{name}.attn.w{part}", x)) for part in "qkv")
            if self.options.get("qk_norm"):
                q, k = self.rms_norm(f"{name}.attn.q_norm", q), self.rms_norm(f"{name}.attn.k_norm", k)
            return self.linear(
                f"{name}.attn.wo", self.attend(f"{name}.attn", self.rotate(q), self.rotate(k), v, causal)
            )

        def mlp(x):
            gate = self.linear(f"{name}.mlp.gate", x)
            return self.linear(f"{name}.mlp.down", gate * gate.sigmoid() * self.linear(f"{name}.mlp.up", x))

        for part, function in (("attn", attention), ("mlp", mlp)):
            x = x + self.drop(
                f"{name}.{part}", self.watch(f"{name}.{part}", function, self.rms_norm(f"{name}.{part}_norm", x))
            )
        return x

    def llama_stack(self, prefix, layers, x, causal=True):
        for layer in range(layers):
            name = f"{prefix}layers.{layer}"
            x = self.watch(name, lambda x, name=name: self.llama_layer(name, x, causal), x)
        return self.watch(f"{prefix}norm", lambda x: self.rms_norm(f"{prefix}norm", x), x)

    def llama(self, input_ids, labels):
        table = self.weights["embed.weight"]
        x = self.llama_stack("", self.options["layers"], table[input_ids])
        return self.cross_entropy(x, table if self.options.get("tied") else self.weights["head.weight"], labels)

    def speech_llama(self, audio, input_ids, labels):
        x = self.llama_stack("encoder.", self.options["encoder_layers"], self.linear("encoder.input", audio), False)
        value, gate = self.linear("adapter.up", self.rms_norm("adapter.pre_norm", x)).chunk(2, -1)
        speech = self.rms_norm("adapter.post_norm", self.linear("adapter.down", value * F.silu(gate)))
        spoken = (audio.shape[1] + 1) // 2
        x = torch.cat([speech[:, :spoken], self.weights["llm.embed.weight"][input_ids[:, spoken:]]], 1)
        return self.cross_entropy(
            self.llama_stack("llm.", self.options["layers"], x), self.weights["llm.head.weight"], labels
        )

    def gpt2(self, input_ids, labels):
        table = self.weights["transformer.wte.weight"]
        x = self.drop("transformer.drop", table[input_ids] + self.weights["transformer.wpe.weight"][: labels.shape[1]])
        for layer in range(self.options["layers"]):
            name = f"transformer.h.{layer}"
            q, k, v = map(
                self.heads, self.linear(f"{name}.attn.c_attn", self.layer_norm(f"{name}.ln_1", x)).chunk(3, -1)
            )
            x = x + self.drop(
                f"{name}.attn", self.linear(f"{name}.attn.c_proj", self.attend(f"{name}.attn", q, k, v, True))
            )
            hidden = F.gelu(self.linear(f"{name}.mlp.c_fc", self.layer_norm(f"{name}.ln_2", x)), approximate="tanh")
            x = x + self.drop(f"{name}.mlp", self.linear(f"{name}.mlp.c_proj", hidden))
        head = table if self.options.get("tied", True) else self.weights["lm_head.weight"]
        return self.cross_entropy(self.layer_norm("transformer.ln_f", x), head, labels)

    def dit(self, latents, text, condition, target, mask):
        def modulation(name):
            return self.linear(name, condition)[:, None].split(self.options["dim"], -1)

        def adapt(name, x, shift, scale):
            return self.watch(name, lambda x: self.layer_norm(name, x, 1e-6), x) * (1 + scale) + shift

        def attention(name, fused):
            q, k, v = map(self.heads, fused.chunk(3, -1))
            q, k = self.rms_norm(f"{name}.q_norm", q, 1e-6), self.rms_norm(f"{name}.k_norm", k, 1e-6)
            return self.attend(name, q, k, v, False)

        def mlp(name, x):
            return self.linear(f"{name}.down", F.gelu(self.linear(f"{name}.up", x), approximate="tanh"))

        kernel, patches = self.weights["patch_embed.weight"], mask.shape[1]
        image = F.conv3d(latents, kernel, self.weights["patch_embed.bias"], stride=kernel.shape[2:]).flatten(2).mT
        streams = {"img": image + self.buffers["positions"], "txt": self.linear("text_in", text)}
        condition = F.silu(self.linear("condition_in", condition))
        for name in (f"double.{layer}" for layer in range(self.options["double_layers"])):
            by = {s: modulation(f"{name}.{s}_mod") for s in streams}
            fused = [
                self.linear(f"{name}.attn.{s}_qkv", adapt(f"{name}.{s}_norm1", x, *by[s][:2]))
                for s, x in streams.items()
            ]
            mixed = attention(f"{name}.attn", torch.cat(fused, 1)).tensor_split([patches], 1)
            for s, part in zip(streams, mixed, strict=True):
                x = streams[s] + by[s][2] * self.linear(f"{name}.attn.{s}_proj", part)
                streams[s] = x + by[s][5] * mlp(f"{name}.{s}_mlp", adapt(f"{name}.{s}_norm2", x, *by[s][3:5]))
        x = torch.cat(list(streams.values()), 1)
        for name in (f"single.{layer}" for layer in range(self.options["single_layers"])):
            shift, scale, gate = modulation(f"{name}.mod")
            normed = adapt(f"{name}.norm", x, shift, scale)
            mixed = self.linear(f"{name}.attn.proj", attention(f"{name}.attn", self.linear(f"{name}.attn.qkv", normed)))
            x = x + gate * (mixed + mlp(f"{name}.mlp", normed))
        x = adapt("final.norm", x[:, :patches], *modulation("final.mod"))
        predicted = self.watch("final.proj", lambda x: self.linear("final.proj", x), x)
        return F.mse_loss(predicted[mask == 1], target[mask == 1], reduction="sum") / target.shape[-1]
