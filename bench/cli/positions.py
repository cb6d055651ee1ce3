"""The order in which programs may pass arguments to the commands' functions, which is not that of --help."""

_NET = "input_shapes outputs stages"
_PICTURES = "mean std scale channels resize size interpolation"
POSITIONS = {
    "calibrate": f"workload path calibration calibrator weights {_NET} {_PICTURES}",
    "diagnose": (
        f"workload device fp32 fp16 against dump item weights batch effort {_NET} keep_fp32 data {_PICTURES} "
        "as_json tf32 bf16 out"
    ),
    "export": f"workload target weights batch opset {_NET}",
    "new": f"workload output tags weights {_NET} {_PICTURES}",
    "run": (
        f"workloads devices fp32 fp16 batches weights effort out {_NET} as_json int8 resume timeout dla "
        f"keep_fp32 data {_PICTURES} tf32 bf16 fp8 calibration calibrator keep_fp16 max_drop max_error "
        "profile builds streams max_latency tags"
    ),
    "show": f"workload weights batch {_NET} as_json",
    "sweep": "suite devices fp32 fp16 effort out as_json tf32 bf16",
}
