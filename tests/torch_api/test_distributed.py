import subprocess
import sys

# Rank 1's share is empty in the last split of each kind.
WORKER = """
import datetime, sys
import torch, torch.distributed as dist
import numbarope as nr

rank, meeting_file = int(sys.argv[1]), sys.argv[2]
options = dist.ProcessGroupGloo._Options()
options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
options._timeout = datetime.timedelta(seconds=300)
group = dist.ProcessGroupGloo(dist.FileStore(meeting_file, 2), rank, 2, options)

torch.manual_seed(0)
q, k, q_up, k_up = (torch.randn(2, 10, heads, 64) for heads in (4, 2, 4, 2))
weights = [torch.randn(64).requires_grad_() for _ in range(2)]
rotary = nr.Rotary(64)


def step(q_part, k_part, positions):
    inputs = q[q_part].requires_grad_(), k[k_part].requires_grad_(), *weights
    heads = nr.rms_norm_rope_qk(*inputs, rotary, layout="bshd", positions=positions, offset=70_000)
    return *heads, *torch.autograd.grad(heads, inputs, (q_up[q_part], k_up[k_part]))


def check(q_part, k_part, positions=None):
    found = step(q_part, k_part, positions)
    for shard, part, expected in zip(found, (q_part, k_part) * 2, whole):
        joined = torch.zeros(expected.shape, dtype=torch.int32)
        joined[part] = shard.detach().view(torch.int32)
        group.allreduce([joined]).wait()
        assert torch.equal(joined, expected.detach().view(torch.int32))
    for gradient, expected in zip(found[4:], whole[4:]):
        group.allreduce([gradient]).wait()
        torch.testing.assert_close(gradient, expected, rtol=1e-5, atol=1e-5)


every = slice(None)
whole = step(every, every, None)
for first in (1, 2):
    kv_heads = torch.arange(2).tensor_split([first])[rank]
    q_heads = torch.arange(4).tensor_split([2 * first])[rank]
    check((every, every, q_heads), (every, every, kv_heads))
for shares in ([[0, 1, 2, 7, 8, 9], [3, 4, 5, 6]], [range(10), []]):
    tokens = torch.tensor(shares[rank], dtype=torch.int64)
    check((every, tokens), (every, tokens), tokens)

# This joins gloo's threads. One that frees a tensor while Python exits aborts the process.
del group
"""


def test_two_processes_that_split_heads_or_tokens_give_the_bits_of_one(tmp_path):
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, tmp_path / "meeting"])
        for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
