// fulmen::arrow has all that this part needs: plugins/object_store/loadable.cpp.
