# Runs its arguments on two servers, 192.0.2.1 and 192.0.2.2, with PET_NODE_RANK set for torchrun.
# It must start in user, mount and network namespaces of its own, which no packet can leave.
set -eu
mount -t tmpfs none /run
for server in 0 1; do ip netns add "server$server"; done
ip link add eth0 netns server0 type veth peer eth0 netns server1
for server in 0 1; do
    ip -n "server$server" address add "192.0.2.$((server + 1))/24" dev eth0
    for device in lo eth0; do ip -n "server$server" link set "$device" up; done
done
PET_NODE_RANK=0 nsenter --net=/run/netns/server0 "$@" &
PET_NODE_RANK=1 nsenter --net=/run/netns/server1 "$@"
wait $!
