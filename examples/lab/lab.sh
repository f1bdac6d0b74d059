#!/usr/bin/env bash
# A practice target in a container of its own. No port of it is published beyond this machine.
set -euo pipefail

name=${LAB_NAME:-codriver-lab}
image=${CODRIVER_IMAGE:-localhost/codriver-sandbox}
here=$(dirname "$(readlink -f "$0")")

remove() {
    podman rm --force --ignore --time 0 "$name" >/dev/null
}

run() {
    remove
    podman run --detach --name "$name" --pull never --network bridge --read-only --user 65534 \
        --cap-drop ALL --security-opt no-new-privileges --log-driver k8s-file \
        --sysctl net.ipv4.ip_unprivileged_port_start=0 \
        "$@" "$image" python3 -u -c "$(cat "$here/target.py")" >/dev/null
}

start() {
    if ! podman image exists "$image"; then
        echo "The image $image is missing. Run: codriver setup" >&2
        exit 3
    fi
    # Some kernels refuse podman's default runtime and limits.
    run 2>/dev/null || run --runtime runc --ulimit nofile=1024:1024 --ulimit nproc=1024:1024
    for _ in $(seq 100); do
        if [[ $(podman logs "$name") == ready* ]]; then
            address=$(podman inspect --format '{{.NetworkSettings.IPAddress}}' "$name")
            echo "The lab is up. Give codriver: --allow $address" >&2
            echo "$address"
            return
        fi
        sleep 0.1
    done
    podman logs "$name" >&2
    echo "The lab did not start." >&2
    exit 3
}

# It holds the flag's hash, because the model is shown a check that fails.
check() {
    digest=$(podman logs "$name" | sed -n '1s/^ready //p')
    echo "grep -o 'flag{.*}' flag.txt | sha256sum | grep -q $digest"
}

case ${1:-} in
    start) start ;;
    stop) remove ;;
    log) podman logs "$name" | tail -n +2 ;;
    check) check ;;
    *)
        echo "usage: $0 start | stop | log (what the target received) | check (for --check)" >&2
        exit 2
        ;;
esac
