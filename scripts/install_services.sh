#!/usr/bin/env bash
# Install MinIO and etcd from conda-forge, and Alluxio from Maven Central, into the folder $1.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
target=$(cd "$1" && pwd)

conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "make services needs micromamba, mamba or conda on the PATH." >&2
    exit 1
}
packages=(minio-server etcd=3.4)
java -version 2>&1 | grep -Eq 'version "(11|17)[."]' || packages+=(openjdk=17)
command -v mvn >/dev/null || packages+=(maven openjdk=17)
rm -rf "$target/env" "$target/alluxio"
"$conda" create --quiet --yes --prefix "$target/env" --override-channels --channel conda-forge \
    "${packages[@]}" >/dev/null

export PATH="$target/env/bin:$PATH"
if [ -x "$target/env/bin/java" ]; then unset JAVA_HOME; fi
# Into another folder first, so that half a download never looks like an installed Alluxio.
mvn --quiet --batch-mode --global-settings "$here/alluxio/settings.xml" \
    --file "$here/alluxio/pom.xml" dependency:copy-dependencies \
    -DincludeScope=runtime -DoutputDirectory="$target/alluxio.partial"
mv "$target/alluxio.partial" "$target/alluxio"

command -v fusermount >/dev/null || command -v fusermount3 >/dev/null ||
    echo "For storage=alluxio_fuse, also install FUSE (Debian: fuse3 and libfuse2)."
