"""How the controller moves to another host when its own dies.

    witness.py    keeps the deployment's terms in Ray's head
    standby.py    a unit's copy of the controller's journal
    follower.py   a unit's watch on the controller: it follows each move, and takes over if it is the standby

The controller's side is `controller/mirror.py`, and a client's is `client/guides.py`.

A *term* names one controller, and at most one copy of its journal. Ray's head lets each term's number be claimed once.
The controller claims the next term to change its standby, and the standby claims it to take over. So if the two are
cut off from each other, only one of them goes on: the first to reach the head. The loser of that race changes nothing,
because a controller says nothing that its standby has not confirmed.

Ray takes up to a minute to notice that a host has vanished, so the standby does not wait for it. It starts a
*successor*: a new controller actor on its own node, which serves from the copy. The first controller's actor comes
back when Ray restarts it. It then serves nobody, but it keeps the deployment's name, and the deployment ends with it.
"""
