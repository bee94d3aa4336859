"""Raw ZeroMQ sockets that stand in for one of this user's workers or servers."""

import zmq

from accel_opt.sync.stores.access import ClientKeys, ServerKeys


def owners_socket(kind):
    socket = zmq.Context.instance().socket(kind)
    socket.linger, socket.rcvtimeo = 0, 30_000
    if kind == zmq.ROUTER:
        socket.curve_server, socket.curve_secretkey = True, ServerKeys.of_owner().secret
    else:
        keys = ClientKeys.of_owner()
        socket.curve_secretkey, socket.curve_publickey = keys.secret, zmq.curve_public(keys.secret)
        socket.curve_serverkey = keys.server
    return socket
