"""Made-up system trees, laid out as NVIDIA's releases are documented to be."""

from pathlib import Path

from tests.support.helpers import write


def _old_rails(address, folder, rails):
    for channel, (name, milliwatts) in enumerate(rails.items()):
        base = f"sys/bus/i2c/drivers/ina3221x/{address}/{folder}"
        yield from {
            f"{base}/rail_name_{channel}": name,
            f"{base}/in_power{channel}_input": milliwatts,
        }.items()


def _new_rails(address, rails):
    base = f"sys/bus/i2c/drivers/ina3221/{address}/hwmon/hwmon3"
    for channel, (name, milliwatts) in [*enumerate(rails.items(), 1), (7, ("sum of shunt voltages", 9000))]:
        yield f"{base}/in{channel}_label", name
        yield f"{base}/in{channel}_input", 5000
        yield f"{base}/curr{channel}_input", milliwatts // 5


def _board(compatible, release, clock, zone, cooler, *rails):
    major, revision = release.split(".", 1)
    thermal = "sys/devices/virtual/thermal"
    return {
        "proc/device-tree/compatible": compatible,
        "etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: t186ref",
        "proc/meminfo": "MemTotal: 4194304 kB\nMemFree: 1024 kB\nMemAvailable: 3145728 kB",
        f"{thermal}/thermal_zone0/type": "PMIC-Die",
        f"{thermal}/thermal_zone0/temp": 100000,
        f"{thermal}/thermal_zone2/type": zone,
        f"{thermal}/thermal_zone2/temp": 47500,
        f"{thermal}/cooling_device0/type": "gpu_scaling",
        f"{thermal}/cooling_device0/cur_state": 3,
        f"{thermal}/cooling_device4/type": cooler,
        f"{thermal}/cooling_device4/cur_state": 0,
        "sys/class/devfreq/15340000.vic/cur_freq": 115200000,
        f"sys/class/devfreq/{clock}/cur_freq": 921600000,
        f"sys/class/devfreq/{clock}/min_freq": 114750000,
        f"sys/class/devfreq/{clock}/max_freq": 1300500000,
        "usr/sbin/nvpmodel": "#!/bin/sh\necho 'NV Fan Mode:quiet\nNV Power Mode: MAXN\n0\nNVPM ERROR: root'",
        **{path: value for group in rails for path, value in group},
    }


# Each draws 6 W in all.
TREES = {
    "tx2": _board(
        *("nvidia,quill\0nvidia,tegra186\0", "32.7.4", "17000000.gp10b", "GPU-therm", "gpu-balanced"),
        _old_rails("0-0040", "iio_device", {"VDD_SYS_GPU": 2500, "VDD_SYS_SOC": 700, "VDD_4V0_WIFI": 0}),
        _old_rails("0-0041", "iio_device", {"VDD_IN": 6000, "VDD_SYS_CPU": 900, "VDD_SYS_DDR": 800}),
    ),
    "nano": _board(
        *("nvidia,jetson-nano\0nvidia,tegra210\0", "32.4.3", "57000000.gpu", "GPU-therm", "gpu-balanced"),
        _old_rails("6-0040", "iio:device0", {"POM_5V_IN": 6000, "POM_5V_GPU": 2000, "POM_5V_CPU": 1000}),
    ),
    "agx-xavier": _board(
        *("nvidia,p2888-0001\0nvidia,tegra194\0", "32.6.1", "17000000.gv11b", "GPU-therm", "gpu-balanced"),
        _old_rails("1-0040", "iio:device0", {"GPU": 1500, "CPU": 500, "SOC": 1000}),
        _old_rails("1-0041", "iio:device1", {"CV": 0, "VDDRQ": 500, "SYS5V": 2500}),
    ),
    "xavier-nx": _board(
        *("nvidia,p3668-0001\0nvidia,tegra194\0", "35.6.4", "17000000.gv11b", "GPU-therm", "gpu-balanced"),
        _new_rails("7-0040", {"VDD_IN": 6000, "VDD_CPU_GPU_CV": 3000, "VDD_SOC": 1000}),
    ),
    "orin": _board(
        *("nvidia,p3701-0000\0nvidia,tegra234\0", "36.4.4", "17000000.gpu", "gpu-thermal"),
        "devfreq-17000000.gpu",
        _new_rails("1-0040", {"VDD_GPU_SOC": 2500, "VDD_CPU_CV": 1000, "VIN_SYS_5V0": 2500}),
        _new_rails("1-0041", {"NC": 4000, "VDDQ_VDD2_1V8AO": 500}),
    ),
    "thor": _board(
        *("nvidia,p3834-0008\0nvidia,tegra264\0", "38.2.0", "gpu-gpc-0", "gpu-thermal", "devfreq-gpu-gpc-0"),
        _new_rails("2-0040", {"VDD_GPU": 2500, "VDD_CPU_SOC_MSS": 1000, "VIN_SYS_5V0": 2500}),
    ),
}


def plant(board, root="root"):
    for path, content in TREES[board].items():
        write(f"{content}\n", Path(root, path)).chmod(0o755)
    return Path(root).absolute()


def as_the_system(root):
    """A folder for PYTHONPATH that makes Python find the tree in place of the machine's own."""
    write(
        "import pathlib\nread, glob = pathlib.Path.read_text, pathlib.Path.glob\n"
        f"def moved(path):\n    twin = pathlib.Path('{root}' + str(path))\n"
        "    return twin if path.is_absolute() and twin.exists() else path\n"
        "pathlib.Path.read_text = lambda path, **options: read(moved(path), **options)\n"
        "pathlib.Path.glob = lambda path, pattern: glob(moved(path), pattern)\n",
        root / "site/sitecustomize.py",
    )
    return root / "site"
