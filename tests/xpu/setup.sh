#!/usr/bin/env bash
# Put Intel's Triton, CPU OpenCL runtime and GPU compiler (IGC) in DIR, for the Python named second.
# Needs x86-64 Debian 12 and micromamba. Only two Debian libraries go outside DIR.
set -euo pipefail
[[ $# == 2 ]] || { echo "usage: $0 DIR PYTHON" >&2; exit 2; }
for tool in apt-get micromamba g++; do
  command -v $tool >/dev/null || { echo "xpu-check needs $tool on PATH; docs/intel.md lists what it needs" >&2; exit 2; }
done
here=$(dirname "$(realpath "$0")") dir=$(realpath -m "$1") python=$2
mkdir -p "$dir"
rm -rf "$dir"/{venv,igc,mamba}

# Intel's Triton would overwrite the plain one, so it gets an environment of its own, which sees the project's behind it.
wheels() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))' own=$dir/venv/bin/python
  "$python" -m venv --without-pip "$dir/venv"
  "$python" -c "$packages" >"$("$own" -c "$packages")/project.pth"
  "$own" -m pip install -q --disable-pip-version-check --no-compile --ignore-installed --no-deps triton-xpu==3.3.0b1
  "$own" -m pip install -q --disable-pip-version-check --no-compile \
    intel-opencl-rt==2026.2.1 intel-cmplr-lib-rt==2026.2.1 pyopencl==2026.1.5 pyelftools==0.32
}

# IGC reads SPIR-V with LLVM 14, whose translator conda-forge lacks.
llvm() {
  local packages=(libllvm14 libllvmspirvlib14) as_root=()
  dpkg -s "${packages[@]}" &>/dev/null && return
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get -qq update
  "${as_root[@]}" apt-get -qq install --no-install-recommends --no-upgrade "${packages[@]}" >/dev/null
}

igc() {
  local from=(--root-prefix "$dir/mamba" --override-channels -c conda-forge) include=$dir/igc/include/igc
  micromamba create -qy -p "$dir/igc" "${from[@]}" spirv-tools=2024.3 'libstdcxx>=13'
  # Named by its address, so that its OpenCL C front end, which SPIR-V does not need, is not solved for.
  micromamba search --json "${from[@]}" intel-graphics-compiler=1.0.17537.20 |
    "$python" -c 'import json, sys; print("@EXPLICIT\n{url}#{md5}".format(**json.load(sys.stdin)["result"]["pkgs"][0]))' \
      >"$dir/mamba/igc.txt"
  micromamba install -qy -p "$dir/igc" "${from[@]}" -f "$dir/mamba/igc.txt"
  rm -r "$dir/mamba"
  g++ -std=c++17 -I"$include"{,/cif,/ocl_igc_shared/executable_format} "$here/translate.cpp" \
    "$include"/cif/cif/{import/cif_main,os/lin/lin_library_handle}.cpp \
    -ldl -Wl,-rpath,'$ORIGIN/../lib' -o "$dir/igc/bin/translate"
}

wheels &
background=$!
llvm
igc
wait $background
