"""What makes a kernel slow, as its compiler reports it: spills, and wgmma that ptxas has serialised."""

import re


def faults(log):
    assert "Used" in log, log
    return re.findall(
        r"[1-9]\d* bytes (?:spill stores|stack frame)|C75\d\d.*|Potential Performance Loss.*|warning.*", log
    )


def faults_in_cache(folder):
    """A list for each kernel. `precompile` gives the log of one, but the cache has them all, after the cubins."""
    files = [path.read_bytes() for path in folder.glob("*.wmkernel")]
    return [faults(file[file.index(b"ptxas") :].decode(errors="ignore")) for file in files]
