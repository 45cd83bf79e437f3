#!/usr/bin/env bash
# Put Intel's Triton, CPU OpenCL runtime, GPU compiler (IGC) and Level Zero driver in DIR, for the Python named second.
# Needs x86-64 Debian. Nothing is installed outside DIR.
set -euo pipefail
[[ $# == 2 ]] || { echo "usage: $0 DIR PYTHON" >&2; exit 2; }
dir=$(realpath -m "$1") python=$2
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
  "Release: $(. /etc/os-release && echo "$VERSION_CODENAME")" | sed -n 1p) || true
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
[[ $mirror && -f $keyring ]] || { echo "xpu-check needs Debian, with a mirror among apt's sources" >&2; exit 2; }
mkdir -p "$dir"
rm -rf "$dir"/{venv,igc,apt}

# Intel's Triton would overwrite the plain one, so it gets an environment of its own, which sees the project's behind it.
wheels() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))' venv_python=$dir/venv/bin/python
  "$python" -m venv --without-pip "$dir/venv"
  "$python" -c "$packages" >"$("$venv_python" -c "$packages")/project.pth"
  "$venv_python" -m pip install -q --disable-pip-version-check --no-compile --ignore-installed --no-deps triton-xpu==3.3.0b1
  "$venv_python" -m pip install -q --disable-pip-version-check --no-compile \
    intel-opencl-rt==2026.2.1 intel-cmplr-lib-rt==2026.2.1 pyopencl==2026.1.5 pyelftools==0.32
}

# Only Debian unstable has the compiler and driver that users run. They come with its C library, and are only unpacked.
compiler_and_driver() {
  local apt=$dir/apt package
  local private=(-qq -o "Dir::Etc::SourceList=$apt/sources" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$apt/lists"
    -o Dir::State::Status=/dev/null -o "Dir::Cache=$apt" -o APT::Architectures=amd64 -o APT::Sandbox::User="$(id -un)")
  mkdir -p "$apt/lists/partial"
  echo "deb [signed-by=$keyring] $mirror unstable main" >"$apt/sources"
  apt-get "${private[@]}" update
  (cd "$apt" && apt-get "${private[@]}" download intel-ocloc libigc2 libigc2-tools libigdfcl2 \
    libze1 libze-intel-gpu1 libigdgmm12 libc6 libgcc-s1 libstdc++6 zlib1g)
  for package in "$apt"/*.deb; do dpkg -x "$package" "$dir/igc"; done
  for package in "$apt"/{libigc2,libze-intel-gpu1}_*.deb; do dpkg-deb --show "$package"; done >"$dir/igc/versions"
  rm -r "$apt"
}

wheels &
background=$!
compiler_and_driver
wait $background
