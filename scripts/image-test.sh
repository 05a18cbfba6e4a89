#!/usr/bin/env bash
# Builds the image and runs the demo and both forms of the command line in it, under an unknown user id.
# With a Docker engine it uses that. Otherwise it needs root, buildah and debootstrap, and makes its own base image.
# Arguments go to the build.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
install -d -m 777 "$scratch/data" "$scratch/out"

if docker info >/dev/null 2>&1; then
  docker build --tag verdictmri "$@" .
  inside() { docker run --rm --network none --user 12345 -v "$scratch/data:/data$1" -v "$scratch/out:/out" verdictmri "${@:2}"; }
else
  export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
  if ! buildah inspect --type image verdictmri-base >/dev/null 2>&1; then
    debootstrap --variant=minbase --include=python3-venv,ca-certificates forky "$scratch/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    base=$(buildah from scratch)
    buildah add "$base" "$scratch/base" /
    buildah config --env PATH=/usr/sbin:/usr/bin "$base"
    buildah commit --rm "$base" verdictmri-base
  fi
  buildah build --build-arg BASE=localhost/verdictmri-base --tag verdictmri "$@" .
  container=$(buildah from localhost/verdictmri)
  trap 'buildah rm "$container"' EXIT
  entrypoint=$(buildah inspect --format '{{index .OCIv1.Config.Entrypoint 0}}' "$container")
  inside() { unshare --net buildah run --user 12345 -v "$scratch/data:/data$1" -v "$scratch/out:/out" "$container" "$entrypoint" "${@:2}"; }
fi

inside "" demo /out/demo
inside "" simulate /data --protocol prostate20 --shape 24 24 8
inside :ro /data /out/maps participant --method nlls
inside :ro fit-dl /data /out/maps
inside :ro /data /out/maps group
ls "$scratch"/out/demo/maps/*.html "$scratch"/out/maps/*desc-{nlls,resnet}.html "$scratch/out/maps/group/agreement.tsv"
echo "The image works. Its output is in $scratch."
